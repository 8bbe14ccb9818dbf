"""Which replica gets an answer. Their pipelines never return a step, so answers stay where they are put."""

import asyncio
from dataclasses import replace

import pytest

from infercore import OverloadedError, RowOutput, SamplerSettings, UnavailableError
from infercore.runtime.driver import Driver
from infercore.runtime.fleet import Fleet
from infercore.runtime.plan import Limits
from infercore.runtime.sequence import Sequence
from tests.support.engines import until

LIMITS = Limits(kv_tokens=10_000, max_sequences=8, max_queue=2, prefill_chunk=10_000, fork=True)
SHARED = [7] * 200


class Stuck:
    async def run(self, plan):
        await asyncio.Future()


@pytest.fixture
async def fleet():
    made = Fleet()
    for _ in range(2):
        made.add(Driver(Stuck(), LIMITS))
    yield made
    for driver in made.drivers:
        driver.pause()


class Watched(Sequence):
    told: list


def submit(fleet, tokens):
    told = []
    sequence = Watched(id="a", tokens=tokens, max_length=999, settings=SamplerSettings(), notify=told.append)
    fleet.submit([sequence])
    sequence.told = told
    return sequence


def homes(fleet, sequences):
    return [next((i for i, driver in enumerate(fleet.drivers) if each in driver), None) for each in sequences]


async def test_a_short_common_beginning_does_not_outweigh_the_load(fleet):
    assert homes(fleet, [submit(fleet, [*SHARED[:30], i]) for i in range(4)]) == [0, 1, 0, 1]


async def test_a_long_one_does_until_its_holder_is_much_busier(fleet):
    assert homes(fleet, [submit(fleet, [*SHARED, i]) for i in range(8)]) == [0, 0, 0, 0, 1, 1, 1, 1]


async def test_no_prefix_is_worth_a_queue_and_the_queues_count_together(fleet):
    assert homes(fleet, [submit(fleet, [*SHARED * 4, i]) for i in range(9)]) == [0] * 8 + [1]
    for i in range(11):
        submit(fleet, [i, 0])
    with pytest.raises(OverloadedError):
        submit(fleet, [1, 2])


async def test_one_replica_at_a_time_is_left_to_fall_idle(fleet):
    assert homes(fleet, [submit(fleet, [i, 1]) for i in range(2)]) == [0, 1]
    rests = [asyncio.create_task(driver.rest()) for driver in fleet.drivers]
    await asyncio.sleep(0)
    assert homes(fleet, [submit(fleet, [i, 0]) for i in range(10)]) == [1] * 9 + [0]
    for rest in rests:
        rest.cancel()


async def test_answers_fail_only_when_no_replica_may_serve_them(fleet):
    first, second = fleet.drivers
    sequences = [submit(fleet, [i, 0]) for i in range(2)]
    first.pause()
    assert homes(fleet, sequences) == [1, 1]
    second.pause()
    second.refuse("No room.")
    assert (homes(fleet, sequences), fleet.refusal) == ([0, 0], None)
    second.resume(Stuck(), LIMITS)
    fleet.stop(sequences[0], keep_cache=False)
    assert (homes(fleet, sequences), sequences[1].told) == ([None, 1], [])
    first.refuse("Gone.")
    second.pause()
    second.refuse("Gone.")
    assert str(sequences[1].told[0].error) == "Gone."
    with pytest.raises(UnavailableError, match="Gone"):
        submit(fleet, [1, 2])


async def test_an_answer_that_outgrows_its_replica_moves_to_one_with_room(fleet):
    class Counting:
        async def run(self, plan):
            return tuple(RowOutput((1,) if row.sampler else ()) for row in plan.rows)

    roomy, small = fleet.drivers
    for driver in fleet.drivers:
        driver.pause()
    small.resume(Counting(), replace(LIMITS, kv_tokens=100))
    sequence = submit(fleet, [1, 2])
    roomy.resume(Counting(), LIMITS)
    assert homes(fleet, [sequence]) == [1]
    await until(lambda: sequence.finished)
    assert (len(sequence.tokens), fleet.moves) == (999, 1)
