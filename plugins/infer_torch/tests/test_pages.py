import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infercore import EngineError
from infercore_torch.kernels import PAGE_SIZE
from infercore_torch.paged.pages import Pages, pages_for

NAMES, LONGEST = (1, 2, 3, 4), 70
NAME = st.sampled_from(NAMES)
ACTION = st.tuples(st.sampled_from(["write", "write", "share", "drop"]), NAME, NAME, *[st.integers(0, 69)] * 2)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(ACTION, min_size=10, max_size=60))
def test_every_sequence_reads_back_what_it_wrote_and_no_page_leaks(actions):
    count = 1 + len(NAMES) * pages_for(LONGEST)
    pages, memory, table, truth = Pages(count), [[None] * PAGE_SIZE for _ in range(count)], {}, {}

    def reserve(name, start, end):
        pages.reserve(name, start, end)
        while pages.copies:
            source, target = pages.copies.popleft()
            memory[target] = list(memory[source])
        table.update(pages.entries)
        pages.entries.clear()

    for step, (action, name, other, back, length) in enumerate(actions):
        kept = max(len(truth.get(name, ())) - back // 3, 0)
        if action == "write":
            end = min(kept + length + 1, LONGEST)
            reserve(name, kept, end)
            truth[name] = truth.get(name, [])[:kept] + [step] * (end - kept)
            for position in range(kept, end):
                memory[table[name, position // PAGE_SIZE]][position % PAGE_SIZE] = step
        elif action == "drop":
            pages.drop(name)
            truth.pop(name, None)
        elif name in truth and other not in truth:
            pages.share(name, other, kept)
            truth[other] = truth[name][:kept]
    for name, values in truth.items():
        reserve(name, len(values), len(values))
        assert [memory[table[name, i // PAGE_SIZE]][i % PAGE_SIZE] for i in range(len(values))] == values
        pages.drop(name)
    assert pages.free == count - 1
    assert memory[0] == [None] * PAGE_SIZE


def test_a_fork_shares_pages_and_copies_only_the_one_it_writes_to():
    pages = Pages(20)
    pages.reserve(1, 0, 100)
    pages.share(1, 2, 70)
    assert (pages.free, len(pages.copies)) == (12, 0)
    pages.reserve(2, 70, 71)
    assert (pages.free, len(pages.copies)) == (11, 1)


def test_a_full_cache_is_an_error_and_loses_no_page():
    pages = Pages(4)
    with pytest.raises(EngineError, match="4 pages"):
        pages.reserve(1, 0, 100)
    pages.drop(1)
    assert pages.free == 3
