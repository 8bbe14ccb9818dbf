"""Which of a pool's models are loaded, on an engine whose models each take 100 bytes."""

import asyncio
import random
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

import infercore_dummy
from infercore import AsyncLLM, ConfigError, EngineError, SamplingParams
from infercore.contract import Costs
from infercore.llm.pool import Pool
from infercore.llm.pool.policy import Resident, victims
from infercore_dummy.stateful import MODEL, StatefulEngine
from tests.support.engines import registry_of, until

SIZES = {"a": 100, "b": 100, "c": 100, "broken": 100, "large": 200, "huge": 900}


class Counted(Pool):
    """`held` has the models whose engines are loaded, and `most` the most bytes that they have ever had."""

    def __init__(self, **options):
        self.held, self.most, self.may_load = [], 0, threading.Event()
        self.may_load.set()
        pool = self

        class Engine(StatefulEngine):
            def costs(self):
                return Costs(layer_bytes=1, stage_bytes=SIZES[self.config.model_id] - MODEL.n_layers)

            def prepare(self, shard):
                pool.may_load.wait()
                if self.config.model_id == "broken":
                    raise EngineError("It is broken.")
                pool.held.append(self.config.model_id)
                pool.most = max(pool.most, sum(map(SIZES.get, pool.held)))
                return super().prepare(shard)

            def unload(self):
                if self.config.model_id in pool.held:
                    pool.held.remove(self.config.model_id)

        (spec,) = infercore_dummy.infercore_engines()
        registry = registry_of(replace(spec, create=Engine, models=dict.fromkeys(SIZES, MODEL)))
        first = AsyncLLM("a", engine="dummy", registry=registry, memory=250)
        super().__init__(first, added=[(name, name) for name in SIZES if name != "a"], **options)

    @asynccontextmanager
    async def leased(self, name, keep_alive=None):
        await self.acquire(member := await self.find(name))
        try:
            yield member.llm
        finally:
            self.release(member, keep_alive)

    async def ask(self, name, keep_alive=None):
        async with self.leased(name, keep_alive) as llm:
            assert (await llm.generate("x", SamplingParams(max_tokens=3)))[0].usage.completion_tokens == 3

    def of(self, name):
        return next(each for each in self.status()["models"] if each["name"] == name)


@pytest.mark.parametrize(
    ("residents", "wanted", "expected"),
    [
        ([(4, True, 1), (4, True, 2)], 2, []),
        ([(4, True, 2), (4, True, 1)], 3, [1]),
        ([(4, False, 1), (4, True, 2)], 3, [1]),
        ([(1, True, 1), (8, True, 2)], 5, [1]),
        ([(4, False, 1), (4, True, 2)], 9, [1, 0]),
    ],
)
def test_the_idle_and_least_recent_leave_first_and_none_needlessly(residents, wanted, expected):
    assert victims([Resident(*each) for each in residents], wanted, 10) == expected


async def test_requests_at_once_load_a_model_once_and_the_least_recent_makes_room():
    async with Counted() as pool:
        assert pool.held == ["a"]
        await asyncio.gather(*(pool.ask("b") for _ in range(20)))
        await pool.ask("a")
        await pool.ask("c")
        assert (pool.held, pool.of("b")["loads"], pool.of("b")["state"]) == (["a", "c"], 1, "unloaded")
    assert pool.held == []


async def test_a_model_that_is_answering_stays_and_new_requests_do_not_starve_the_one_that_waits():
    async with Counted() as pool:
        async with pool.leased("a"):
            large = asyncio.create_task(pool.ask("large"))
            await until(lambda: pool.first.is_draining)
            again = asyncio.create_task(pool.ask("a"))
            await asyncio.wait([large, again], timeout=0.2)
            assert (pool.held, large.done(), again.done()) == (["a"], False, False)
        await large
        assert not again.done()
        await again


async def test_a_request_that_gives_up_evicts_nothing():
    async with Counted() as pool:
        async with pool.leased("a"):
            large = asyncio.create_task(pool.ask("large"))
            await until(lambda: pool.first.is_draining)
            large.cancel()
            await pool.ask("a")
        assert (pool.held, pool.of("large")["loads"]) == (["a"], 0)


async def test_one_that_cannot_load_disturbs_no_other_and_says_why():
    async with Counted() as pool, pool.leased("a"):
        with pytest.raises(EngineError, match="It is broken"):
            await pool.ask("broken")
        await pool.ask("b")
        with pytest.raises(ConfigError, match="Allow more with --memory"):
            await pool.ask("huge")
        assert pool.held == ["a", "b"]
        assert (pool.of("broken")["state"], pool.status()["pool"]["used_bytes"]) == ("failed", 200)


async def test_a_loaded_model_answers_while_another_loads():
    async with Counted() as pool:
        pool.may_load.clear()
        loading = asyncio.create_task(pool.ask("b"))
        await until(lambda: pool.of("b")["memory_bytes"])
        await pool.ask("a")
        assert pool.of("b")["state"] == "loading"
        pool.may_load.set()
        await loading


async def test_an_idle_model_leaves_in_time_but_for_the_first_and_one_that_is_asked_to_stay():
    async with Counted(keep_alive=0.05) as pool:
        await pool.ask("b")
        await until(lambda: pool.held == ["a"])
        await pool.ask("b", keep_alive=100)
        await pool.ask("a", keep_alive=0)
        await until(lambda: pool.held == ["b"])
        assert pool.of("b")["expires_in"] > 50


async def test_any_mix_of_requests_and_hang_ups_stays_inside_the_budget():
    async def client(draw):
        for _ in range(40):
            asking = asyncio.create_task(pool.ask(draw.choice([*SIZES]), draw.choice([None, None, 0])))
            if draw.random() < 0.3:
                await asyncio.sleep(draw.random() / 100)
                asking.cancel()
            outcomes.add(type((await asyncio.gather(asking, return_exceptions=True))[0]))

    outcomes = set()
    async with Counted() as pool:
        await asyncio.gather(*(client(random.Random(seed)) for seed in range(8)))
        assert not any(each["active_requests"] for each in pool.status()["models"])
    assert outcomes == {type(None), asyncio.CancelledError, EngineError, ConfigError}
    assert (pool.most, pool.held) == (200, [])
