import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infercore import EngineError
from infercore_torch.kernels import PAGE_SIZE
from infercore_torch.paged.pages import Pages, pages_for

NAMES, LONGEST = "abcd", 70
NAME = st.sampled_from(NAMES)
ACTION = st.tuples(st.sampled_from(["write", "write", "share", "move", "drop"]), NAME, NAME, *[st.integers(0, 69)] * 2)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(ACTION, min_size=10, max_size=60))
def test_every_sequence_reads_back_what_it_wrote_and_no_page_leaks(actions):
    count = 1 + len(NAMES) * pages_for(LONGEST)
    pages, memory, table, truth = Pages(count, len(NAMES)), [[None] * PAGE_SIZE for _ in range(count)], {}, {}

    def reserve(name, start, end):
        slot = pages.reserve(name, start, end)
        while pages.copies:
            source, target = pages.copies.popleft()
            memory[target] = list(memory[source])
        table.update(pages.entries)
        pages.entries.clear()
        return slot

    for step, (action, name, other, back, length) in enumerate(actions):
        kept = max(len(truth.get(name, ())) - back // 3, 0)
        if action == "write":
            end = min(kept + length + 1, LONGEST)
            slot = reserve(name, kept, end)
            truth[name] = truth.get(name, [])[:kept] + [step] * (end - kept)
            for position in range(kept, end):
                memory[table[slot, position // PAGE_SIZE]][position % PAGE_SIZE] = step
        elif action == "drop":
            pages.drop(name)
            truth.pop(name, None)
        elif name in truth and other not in truth:
            getattr(pages, action)(name, other, kept)
            truth[other] = (truth[name] if action == "share" else truth.pop(name))[:kept]
    for name, values in truth.items():
        slot = reserve(name, len(values), len(values))
        assert [memory[table[slot, i // PAGE_SIZE]][i % PAGE_SIZE] for i in range(len(values))] == values
        pages.drop(name)
    assert pages.free == count - 1
    assert memory[0] == [None] * PAGE_SIZE


def test_a_fork_shares_pages_and_copies_only_the_one_it_writes_to():
    pages = Pages(20, 3)
    pages.reserve("a", 0, 100)
    pages.share("a", "b", 70)
    assert (pages.free, len(pages.copies)) == (12, 0)
    pages.reserve("b", 70, 71)
    assert (pages.free, len(pages.copies)) == (11, 1)


def test_a_full_cache_is_an_error_and_loses_no_page():
    pages = Pages(4, 1)
    with pytest.raises(EngineError, match="4 pages"):
        pages.reserve("a", 0, 100)
    with pytest.raises(EngineError, match="1 sequences"):
        pages.reserve("b", 0, 1)
    pages.drop("a")
    assert pages.free == 3
