"""Engines and strategies that misbehave. The head and the nodes share this process, and talk over loopback."""

import asyncio
import threading
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

import infercore_dummy
from infercore import AsyncLLM, EngineError, SamplingParams, hookimpl
from infercore.cluster.head import route
from infercore.cluster.node.lifetime import lend
from infercore.cluster.node.terms import Lender
from infercore.llm.options import Options
from infercore.partitioning import Share, Strategy
from infercore_dummy import StatefulEngine
from tests.support.engines import Stateful, registry_of, until

PARAMS = SamplingParams(max_tokens=30)


@pytest.fixture
async def expected():
    async with Stateful() as llm:
        return (await llm.generate("hello", PARAMS))[0].text


@pytest.fixture
async def lent():
    """Starts a node with an engine class, and gives its address."""
    async with AsyncExitStack() as nodes:

        async def start(name, engine_class=StatefulEngine):
            (spec,) = infercore_dummy.infercore_engines()
            lender = Lender(registry_of(replace(spec, create=engine_class)), "dummy", None, Options().lending)
            return str(await nodes.enter_async_context(lend(lender, None, listen="127.0.0.1:0", name=name)))

        yield start


async def test_an_error_in_a_step_reaches_the_head_with_the_nodes_name_and_spares_the_rest(lent, expected):
    engines = []

    class Allergic(StatefulEngine):
        def forward(self, batch, wanted):
            if ord("!") in batch.tokens:
                raise RuntimeError("no exclamations")
            return super().forward(batch, wanted)

    def last(config):
        engines.append(StatefulEngine(config))
        return engines[-1]

    async with Stateful(peers=[await lent("a", Allergic), await lent("b", last)], split=[2, 3, 3]) as llm:
        with pytest.raises(EngineError, match=r"On a: .*no exclamations"):
            await llm.generate("hello!", PARAMS)
        await until(lambda: not llm.engines[-1].caches and not engines[-1].caches)
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert llm.status()["recoveries"] == 0


async def test_an_engine_that_hangs_in_a_live_process_is_replaced(lent, expected, monkeypatch):
    monkeypatch.setattr(route, "STALL_S", 1)
    released = threading.Event()

    class Hanging(StatefulEngine):
        def forward(self, batch, wanted):
            if batch.rows[0].start == 20:
                released.wait()
            return super().forward(batch, wanted)

    peers = [await lent("a"), await lent("b", Hanging), await lent("c")]
    try:
        async with Stateful(peers=peers, split=[2, 2, 2, 2]) as llm:
            assert (await llm.generate("hello", PARAMS))[0].text == expected
            (absent,) = [node for node in llm.status()["nodes"] if node["state"] == "absent"]
            assert absent["name"] == "b"
            assert "has not finished a step" in absent["reason"]
    finally:
        released.set()


async def test_a_node_that_cannot_load_its_layers_is_planned_around(lent, expected):
    class Boastful(StatefulEngine):
        def costs(self):
            return replace(super().costs(), bandwidth=1e15)

        def prepare(self, shard):
            raise MemoryError

    async with Stateful(peers=[await lent("a", Boastful)], delay=0.002) as llm:
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert "The memory ran out" in llm.status()["nodes"][1]["reason"]


async def test_a_long_prompt_goes_in_chunks_that_keep_every_stage_busy_and_no_more(lent):
    seen, gate = [], threading.Event()

    class Gated(StatefulEngine):
        def forward(self, batch, wanted):
            gate.wait()
            return super().forward(batch, wanted)

    class Counting(StatefulEngine):
        def forward(self, batch, wanted):
            seen.append(len(batch.tokens))
            return super().forward(batch, wanted)

    peers = [await lent("a", Counting), await lent("b", Gated)]
    async with Stateful(peers=peers, split=[2, 3, 3], prefill_chunk=100) as llm:
        answer = asyncio.create_task(llm.generate("x" * 1000, SamplingParams(max_tokens=2)))
        await until(lambda: len(seen) == 3)
        await asyncio.sleep(0.2)  # for a chunk that must not come
        assert seen == [100] * 3
        gate.set()
        await answer
    assert seen == [100] * 10 + [1]


@pytest.mark.parametrize(
    ("plan", "stages"),
    [
        (lambda problem: [Share(0, 1), Share(1, problem.n_layers - 1)], ["local", "a"]),
        (lambda problem: [Share(1, 3)], ["local"]),
        (lambda problem: 1 / 0, ["local"]),
    ],
    ids=["sound", "wrong", "raising"],
)
async def test_a_plugins_strategy_is_used_and_the_default_stands_in_if_it_fails(lent, expected, plan, stages):
    class Plugin:
        @hookimpl
        def infercore_partitioning_strategies(self):
            return [Strategy("mine", plan)]

    registry = registry_of(*infercore_dummy.infercore_engines())
    registry.register(Plugin())
    options = {"engine": "dummy", "registry": registry, "peers": [await lent("a")], "strategy": "mine"}
    async with AsyncLLM("dummy-stateful", **options) as llm:
        assert [stage["node"] for stage in llm.status()["stages"]] == stages
        assert (await llm.generate("hello", PARAMS))[0].text == expected
