"""A fault ends the request that caused it and no other, and leaves no cache behind."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from infercore import EngineError, SamplingParams, TokenLogprob
from infercore.runtime.scheduler import Scheduler
from infercore_dummy import StatefulEngine
from tests.support.engines import Allergic, Poisoned, Stateful, until

PARAMS = SamplingParams(max_tokens=20)
SCORE = SamplingParams(max_tokens=0, prompt_logprobs=1)
GOOD = ["a shared beginning", "a shared beginning, and more", "something else"]


async def texts(llm, prompts=GOOD):
    return [result.text for result in await llm.generate(prompts, PARAMS)]


@pytest.fixture
async def expected():
    async with Stateful() as llm:
        return await texts(llm)


@pytest.mark.parametrize("split", [None, [3, 5]], ids=["whole", "split"])
@pytest.mark.parametrize("params", [PARAMS, SCORE], ids=["sampled", "scored"])
@pytest.mark.parametrize(("engine", "message"), [(Poisoned, "damaged"), (Allergic, "no exclamations")])
async def test_a_bad_row_fails_alone_and_its_cache_is_dropped(expected, engine, message, params, split):
    async with Stateful(engine, split=split) as llm:
        bad = llm.generate("a shared beginning, alas!", params)
        error, others = await asyncio.gather(bad, texts(llm), return_exceptions=True)
        assert (type(error), message in str(error), others) == (EngineError, True, expected)
        await until(lambda: not any(each.poisoned & each.caches.keys() for each in llm.engines))
        assert await texts(llm) == expected


async def test_a_poisoned_cache_that_nothing_had_noticed_costs_only_a_replay(expected):
    async with Stateful(Poisoned) as llm:
        await llm.generate("a shared beginning, alas!", SamplingParams(max_tokens=0))
        (engine,) = llm.engines
        assert engine.poisoned & engine.caches.keys()
        assert await texts(llm) == expected
        assert not engine.poisoned & engine.caches.keys()


async def test_answers_end_even_if_every_shared_step_fails(expected):
    failures = []

    class Cramped(StatefulEngine):
        def forward(self, batch, wanted):
            if len(batch.rows) > 1:
                failures.append(batch)
                raise MemoryError
            return super().forward(batch, wanted)

    async with Stateful(Cramped) as llm:
        assert await texts(llm) == expected
    assert 0 < len(failures) < 10


@pytest.mark.parametrize(
    "change",
    [
        {"logprobs": None, "tokens": (256,)},
        {"logprobs": ("high",)},
        {"logprobs": (TokenLogprob(97, -1.0, ((97, np.nan),)),)},
        {"logprobs": (TokenLogprob(97, np.inf),)},
        {"tokens": (257,)},
        {"tokens": None},
    ],
    ids=str,
)
async def test_an_output_that_makes_no_sense_ends_its_own_request(expected, change):
    class Careless(StatefulEngine):
        def answer(self, batch, wanted):
            pairs = zip(batch.rows, super().answer(batch, wanted), strict=True)
            return tuple(output if row.logprobs is None else replace(output, **change) for row, output in pairs)

    async with Stateful(Careless) as llm:
        bad = llm.generate("x", replace(PARAMS, logprobs=1))
        error, others = await asyncio.gather(bad, texts(llm), return_exceptions=True)
        assert (type(error), others) == (EngineError, expected)


@pytest.mark.parametrize("method", ["_choose", "_advance", "complete"])
async def test_an_exception_in_the_scheduler_leaves_no_request_waiting(expected, monkeypatch, method):
    async with Stateful() as llm:
        with monkeypatch.context() as patch:
            patch.setattr(Scheduler, method, lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                await texts(llm)
        assert await texts(llm) == expected
