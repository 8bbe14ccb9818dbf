"""Engines and strategies that misbehave. The head and the nodes share this process, and talk over loopback."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack
from dataclasses import replace

import numpy as np
import pytest

import infercore_dummy
from infercore import AsyncLLM, ConfigError, EngineError, SamplingParams, hookimpl
from infercore.cluster.head import member, roster, route, supervisor
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.dialing import Connection
from infercore.cluster.node.admission import JobAcceptor
from infercore.cluster.node.lifetime import lend
from infercore.contract import UnavailableError
from infercore.engine import machine
from infercore.llm.options import Options
from infercore.partitioning import Share, Strategy
from infercore_dummy import StatefulEngine
from tests.support.engines import Allergic, Poisoned, Stateful, registry_of, until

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
            acceptor = JobAcceptor(
                registry_of(replace(spec, create=engine_class)), "dummy", None, Options().device_config
            )
            return str(await nodes.enter_async_context(lend(acceptor, None, listen="127.0.0.1:0", name=name)))

        yield start


@pytest.fixture
def no_return(monkeypatch):
    """A node that failed is tried again after seconds, which a busy machine may take to reach a test's last line."""
    monkeypatch.setattr(roster, "rest_after", lambda faults: 600)


async def test_an_error_in_a_step_reaches_the_head_with_the_nodes_name_and_spares_the_rest(lent, expected):
    engines = []

    def last(config):
        engines.append(StatefulEngine(config))
        return engines[-1]

    async with Stateful(peers=[await lent("a", Allergic), await lent("b", last)], split=[2, 3, 3]) as llm:
        with pytest.raises(EngineError, match=r"On a: .*no exclamations"):
            await llm.generate("hello!", PARAMS)
        await until(lambda: not llm.engines[-1].caches and not engines[-1].caches)
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert llm.status()["recoveries"] == 0


@pytest.mark.parametrize("engine", [Allergic, Poisoned])
async def test_bad_requests_fail_alone_and_get_no_healthy_node_dropped(lent, expected, engine):
    async with Stateful(peers=[await lent("a", engine), await lent("b", engine)], split=[2, 3, 3]) as llm:
        for _ in range(12):
            with pytest.raises(EngineError, match=r"On [ab]: "):
                await llm.generate("hello!", PARAMS)
        answers = await asyncio.gather(
            *(llm.generate(f"hello{'!' * (index % 2)}", PARAMS) for index in range(12)), return_exceptions=True
        )
        assert [each[0].text for each in answers[::2]] == [expected] * 6
        assert {type(each) for each in answers[1::2]} == {EngineError}
        assert (llm.status()["recoveries"], len(llm.status()["stages"])) == (0, 3)


async def test_an_engine_that_hangs_in_a_live_process_is_replaced(lent, expected, monkeypatch, no_return):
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


@pytest.mark.slow
@pytest.mark.parametrize("during", ["prepare", "forward"])
async def test_a_pause_of_the_head_nodes_process_is_blamed_on_no_stage(lent, expected, monkeypatch, during):
    monkeypatch.setattr(route, "STALL_S", 4)
    monkeypatch.setattr(member, "LOAD_STALL_S", 0)  # and a second for each of 4 layers
    loop, pauses = asyncio.get_running_loop(), {during: 5}

    def pause(call):
        if seconds := pauses.pop(call, 0):
            time.sleep(1.2)  # so that the head node has seen it at work
            loop.call_soon_threadsafe(time.sleep, seconds)
            time.sleep(seconds + 0.3)

    class Pausing(StatefulEngine):
        def prepare(self, shard):
            pause("prepare")
            return super().prepare(shard)

        def forward(self, batch, wanted):
            if batch.rows[0].start == 20:
                pause("forward")
            return super().forward(batch, wanted)

    async with Stateful(peers=[await lent("a", Pausing)], split=[4, 4]) as llm:
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert not pauses
        assert [event["kind"] for event in llm.status()["events"]] == ["layout"]


def grouped(peers, engine_class=StatefulEngine):
    return Stateful(engine_class, "dummy-wide", peers=peers, tensor_parallel=1 + len(peers))


def absent(llm):
    return {node["name"]: node["reason"] for node in llm.status()["nodes"] if node["state"] == "absent"}


@pytest.mark.parametrize("name", ["local", "a", "b"])
async def test_a_step_that_fails_on_one_member_names_it_and_leaves_the_group_whole(lent, expected, name):
    kinds = dict.fromkeys(("local", "a", "b"), StatefulEngine) | {name: Allergic}
    async with grouped([await lent(each, kinds[each]) for each in "ab"], kinds["local"]) as llm:
        for _ in range(6):
            with pytest.raises(EngineError, match=rf"^On {name}: [^:]*(failed: )?no exclamations"):
                await llm.generate("hello!", PARAMS)
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert llm.status()["recoveries"] == 0


@pytest.mark.parametrize(("fault", "reason"), [(None, "has not finished a step"), (UnavailableError, "Gone")])
async def test_a_follower_that_hangs_or_loses_its_device_is_the_one_dropped(
    lent, expected, monkeypatch, no_return, fault, reason
):
    monkeypatch.setattr(route, "STALL_S", 1)
    released = threading.Event()

    class Failing(StatefulEngine):
        def forward(self, batch, wanted):
            if batch.rows[0].start >= 20:
                if fault:
                    raise fault("Gone")
                released.wait()
            return super().forward(batch, wanted)

    try:
        async with grouped([await lent("a"), await lent("b", Failing)]) as llm:
            assert (await llm.generate("hello", PARAMS))[0].text == expected
            assert list(absent(llm)) == ["b"]
            assert reason in absent(llm)["b"]
    finally:
        released.set()


async def test_so_is_a_follower_that_fails_every_step(lent, expected, no_return):
    class Broken(StatefulEngine):
        def forward(self, batch, wanted):
            raise MemoryError

    async with grouped([await lent("a", Broken), await lent("b")]) as llm:
        for _ in range(5):
            with pytest.raises(EngineError, match="On a: MemoryError"):
                await llm.generate("hello", PARAMS)
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert list(absent(llm)) == ["a"]


async def test_a_shut_port_rules_a_group_out_and_is_explained_if_one_was_asked_for(lent, expected, monkeypatch):
    monkeypatch.setattr(Connection, "group_address", Address("127.0.0.1", 0))
    peers = [await lent("a")]
    async with Stateful(model="dummy-wide", peers=peers, delay=0.002) as llm:
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert "group" not in llm.status()["stages"][0]
    starting = asyncio.create_task((llm := grouped(peers)).start())
    await until(lambda: "See --group-port" in llm.waiting_for)
    starting.cancel()
    await asyncio.gather(starting, return_exceptions=True)
    await llm.close()


async def test_a_node_that_cannot_load_its_layers_is_planned_around(lent, expected):
    class Boastful(StatefulEngine):
        def costs(self):
            return replace(super().costs(), bandwidth=1e15)

        def prepare(self, shard):
            raise MemoryError

    async with Stateful(peers=[await lent("a", Boastful)], delay=0.002) as llm:
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert "The memory ran out" in llm.status()["nodes"][1]["reason"]


@pytest.mark.parametrize(
    ("result", "place"),
    [
        (lambda rows: [[0]] * rows, 0),
        (lambda rows: np.full((rows, 257), np.nan), 0),
        (lambda rows: np.full((rows, 257), np.nan), 1),
    ],
    ids=["not an array", "NaN in the middle", "NaN at the end"],
)
async def test_an_engine_that_fails_every_step_is_replaced(lent, expected, no_return, result, place):
    class Broken(StatefulEngine):
        def forward(self, batch, wanted):
            return result(len(batch.tokens))

    peers = [await lent("b")]
    peers.insert(place, await lent("a", Broken))
    async with Stateful(peers=peers, split=[2, 3, 3]) as llm:
        for _ in range(5):
            with pytest.raises(EngineError, match="On a: "):
                await llm.generate("hello", PARAMS)
        assert (await llm.generate("hello", PARAMS))[0].text == expected
        assert [node["name"] for node in llm.status()["nodes"] if node["state"] == "absent"] == ["a"]


@pytest.mark.slow
async def test_a_load_that_hangs_is_given_up_and_does_not_hold_up_the_next_head(lent, expected, monkeypatch):
    monkeypatch.setattr(member, "LOAD_STALL_S", -6)  # and a second for each of 8 layers
    released = threading.Event()

    class Hanging(StatefulEngine):
        def prepare(self, shard):
            released.wait()

    peers = [await lent("a", Hanging)]
    try:
        for reason in ("no progress with loading", "still finishing work for its last head"):
            async with Stateful(peers=peers, delay=0.002) as llm:
                assert (await llm.generate("hello", PARAMS))[0].text == expected
                assert reason in llm.status()["nodes"][1]["reason"]
    finally:
        released.set()


@pytest.mark.slow
async def test_nodes_that_fail_slowly_are_not_chosen_in_turn_for_ever(lent):
    class Doomed(StatefulEngine):
        def prepare(self, shard):
            time.sleep(5.5)  # longer than the first rest
            raise RuntimeError("a driver error")

    async with Stateful(peers=[await lent("a", Doomed), await lent("b", Doomed)], delay=0.002) as llm:
        assert [stage["node"] for stage in llm.status()["stages"]] == ["local"]


async def test_memory_that_is_freed_while_the_head_waits_is_noticed(lent, monkeypatch):
    monkeypatch.setattr(supervisor, "RESURVEY_S", 0)
    monkeypatch.setattr(machine, "free_memory", lambda: 3 * 2**20)
    llm = Stateful(peers=[await lent("a")])
    starting = asyncio.create_task(llm.start())
    await until(lambda: "does not fit, by 2.0 MiB" in llm.waiting_for)
    monkeypatch.setattr(machine, "free_memory", lambda: 4 * 2**20)
    await starting
    assert len(llm.status()["stages"]) == 2
    await llm.close()


async def test_a_context_that_was_asked_for_and_does_not_fit_is_an_error(lent):
    with pytest.raises(ConfigError, match="max_context is 1000, but the memory holds 100 tokens"):
        await Stateful(peers=[await lent("a")], split=[4, 4], kv_tokens=100, max_context=1000).start()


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
