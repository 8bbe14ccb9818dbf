"""The scheduler's policy, with no engine: every sampled token is 1."""

import pytest

from infercore import OverloadedError, RequestError, RowOutput, SamplerSettings
from infercore.runtime.plan import Limits
from infercore.runtime.scheduler import Scheduler, check_room
from infercore.runtime.sequence import Sequence

LONG = list(range(100, 140))


def make(**limits):
    defaults = {"kv_tokens": 1000, "max_sequences": 4, "max_queue": 4, "prefill_chunk": 16, "fork": True}
    return Scheduler(Limits(**defaults | limits))


def add(scheduler, name, prompt, new=50):
    settings = SamplerSettings()
    scheduler.add([Sequence(id=name, tokens=list(prompt), max_length=len(prompt) + new, settings=settings, notify=id)])


def step(scheduler):
    plan = scheduler.schedule()
    for sequence, row in zip(plan.sequences, plan.rows, strict=True):
        scheduler.complete(sequence, row, RowOutput((1,) if row.sampler else ()))
    return plan


def rows(plan):
    return [(row.sequence_id, row.start, row.length) for row in plan.rows]


def finish(scheduler):
    while scheduler.load > len(scheduler.outgrown):
        step(scheduler)


def test_a_long_prompt_goes_in_chunks_and_samples_only_at_its_end():
    add(scheduler := make(), "a", LONG)
    plans = [step(scheduler) for _ in range(4)]
    assert [rows(plan) for plan in plans] == [[("a", 0, 16)], [("a", 16, 16)], [("a", 32, 8)], [("a", 40, 1)]]
    assert [plan.rows[0].sampler is not None for plan in plans] == [False, False, True, True]


def test_a_newcomer_joins_in_small_chunks_while_others_stream():
    add(scheduler := make(), "a", [5, 6])
    step(scheduler)
    add(scheduler, "b", LONG)
    assert rows(step(scheduler)) == [("a", 2, 1), ("b", 0, 4)]


def test_identical_prompts_are_computed_once():
    scheduler = make(prefill_chunk=64)
    for name in "abc":
        add(scheduler, name, LONG)
    assert rows(step(scheduler)) == [("a", 0, 40)]
    assert rows(step(scheduler)) == [("a", 40, 1), ("b", 39, 1), ("c", 39, 1)]


def test_the_next_turn_takes_over_the_cache_and_another_chat_copies_it():
    add(scheduler := make(), "a", LONG, new=2)
    finish(scheduler)
    add(scheduler, "other", [*LONG[:10], 7], new=1)
    assert (plan := step(scheduler)).forks[0].length == 10
    assert plan.releases == ()
    add(scheduler, "next", [*LONG, 1, 1, 7])
    assert (plan := step(scheduler)).forks[0].length == 41
    assert plan.releases == ("a",)


def test_the_least_recently_used_cache_is_evicted():
    scheduler = make(max_sequences=3)
    for name, prompt in (("a", LONG), ("b", [2, 3]), ("c", [*LONG[:5], 9])):
        add(scheduler, name, prompt, new=1)
        finish(scheduler)
    add(scheduler, "d", [4])
    assert step(scheduler).releases == ("b",)


def test_the_youngest_is_preempted_and_replayed():
    scheduler = make(kv_tokens=12, fork=False)
    add(scheduler, "old", [2, 3], new=8)
    add(scheduler, "young", [4, 5], new=8)
    plans = [step(scheduler) for _ in range(9)]
    assert (rows(plans[5]), plans[5].releases) == ([("old", 6, 1)], ("young",))
    assert plans[8].tokens == [4, 5, 1, 1, 1, 1, 1]


def test_batches_in_flight_share_the_sequences():
    scheduler = make(depth=2)
    for token, name in enumerate("abcd"):
        add(scheduler, name, [token])
    step(scheduler)
    assert [rows(scheduler.schedule()) for _ in range(2)] == [[("a", 1, 1), ("b", 1, 1)], [("c", 1, 1), ("d", 1, 1)]]


def test_the_chunks_of_one_prompt_follow_each_other_down_the_pipeline():
    add(scheduler := make(depth=4), "a", LONG)
    assert [rows(scheduler.schedule()) for _ in range(3)] == [[("a", 0, 16)], [("a", 16, 16)], [("a", 32, 8)]]
    assert scheduler.schedule() is None


def test_after_a_restart_with_less_room_only_an_answer_that_outgrows_it_waits():
    scheduler = make()
    add(scheduler, "long", LONG[:10], new=20)
    add(scheduler, "short", [1], new=5)
    step(scheduler)
    long, short = scheduler.running
    scheduler.restart(make(kv_tokens=15).limits)
    finish(scheduler)
    assert (len(long.tokens), len(short.tokens)) == (16, 6)
    assert scheduler.outgrown == [long]
    scheduler.restart(make().limits)
    finish(scheduler)
    assert len(long.tokens) == 30


def test_the_queue_is_bounded():
    scheduler = make(max_sequences=1, max_queue=1)
    with pytest.raises(RequestError, match="3 answers"):
        check_room(3, scheduler.load, scheduler.room)
    add(scheduler, "a", [1])
    add(scheduler, "b", [1])
    with pytest.raises(OverloadedError):
        check_room(1, scheduler.load, scheduler.room)


def test_a_plain_decoding_row_is_like_any_other_even_to_an_engine_that_reads_its_dict():
    add(scheduler := make(), "a", [5, 6])
    (sequence,) = step(scheduler).sequences
    sequence.logprobs = 2
    plain = sequence.plain_row()
    assert vars(plain) == vars(scheduler._row(sequence, sequence.cached, 1, None))
    assert plain.sampler.position == sequence.planned == 3
