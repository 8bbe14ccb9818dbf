"""Replicas on plain peers, and a launcher that is not Ray."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from infercore import AsyncLLM, ConfigError, EngineError, SamplingParams, hookimpl
from infercore.llm import lend
from infercore.plugins import Launcher, Registry
from tests.support.cluster import DUMMY, complete_all, layout, requests, streamed_through
from tests.support.processes import STATEFUL, running, wait_until

pytestmark = pytest.mark.slow

SLOW = ["--engine-option", "delay=0.002"]
STATEFULLY = {"model": "dummy-stateful", "engine": "dummy"}


def states(head):
    return [replica["state"] for replica in head.cluster()["replicas"]]


def test_answers_move_when_their_replica_dies_and_it_returns_with_its_nodes(cluster, alone):
    nodes = [cluster.node(name, *DUMMY, *SLOW) for name in "abcd"]
    head = cluster.head(nodes, *STATEFUL, "--replicas", 2, "--split", "0,3,5")
    whole, bodies = [("a", 0, 2), ("b", 3, 7), ("c", 0, 2), ("d", 3, 7)], requests(6, 120)
    wait_until(lambda: layout(head) == whole)
    with streamed_through(head, bodies, alone(bodies)):
        assert [replica["running"] for replica in head.cluster()["replicas"]] == [3, 3]
        for node in nodes[2:]:
            node.kill()
    assert (head.cluster()["moves"], head.http.get("/health").status_code) == (3, 200)
    wait_until(lambda: states(head) == ["serving", "waiting"])
    for node in nodes[2:]:
        node.start()
    wait_until(lambda: layout(head) == whole)
    assert complete_all(head, bodies) == alone(bodies)
    assert all(stage["steps"] for stage in head.cluster()["stages"])


def test_the_head_can_be_a_replica_and_each_chat_goes_back_to_its_cache(cluster):
    head = cluster.head([cluster.node("a", *DUMMY, *SLOW)], *STATEFUL, *SLOW, "--replicas", 2)
    wait_until(lambda: layout(head) == [("local", 0, 7), ("a", 0, 7)])
    chats = [letter * 100 for letter in "xy"]
    complete_all(head, [{"prompt": chat, "max_tokens": 60} for chat in chats])
    assert [stage["cached_sequences"] for stage in head.cluster()["stages"]] == [1, 1]
    for chat in chats:
        usage = head.http.post("/v1/completions", json={"prompt": f"{chat}?", "max_tokens": 1}).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 100


def with_launcher(run):
    class Plugin:
        @hookimpl
        def infercore_launchers(self):
            return [Launcher("here", run, options=("colour",))]

    (registry := Registry.installed()).register(Plugin())
    return {**STATEFULLY, "registry": registry, "launcher": "here"}


async def test_a_launchers_node_may_come_back_at_another_address_and_answers_wait_for_it():
    restart, ended = asyncio.Event(), asyncio.Event()

    async def run(launch):
        async with AsyncExitStack() as stack:
            stack.callback(ended.set)
            async with lend(listen="127.0.0.1:0", **launch.settings) as address:
                launch.report(0, 0, address)
                await restart.wait()
            await asyncio.sleep(2.5)  # longer than plain peers are waited for
            launch.report(0, 0, await stack.enter_async_context(lend(listen="127.0.0.1:0", **launch.settings)))
            await asyncio.Future()

    params, pieces = SamplingParams(max_tokens=100, temperature=0), []
    async with AsyncLLM(**with_launcher(run), engine_options={"delay": "0.001"}) as llm:
        (expected,) = await llm.generate("Hello", params)
        async for delta in llm.stream("Hello", params):
            pieces.append(delta.text)
            restart.set()
        assert ("".join(pieces), llm.status()["recoveries"]) == (expected.text, 1)
    assert ended.is_set()


STALLING = """
import asyncio, sys
from infercore import hookimpl
from infercore.plugins import Launcher

async def run(launch):
    try:
        print("Starting nodes", file=sys.stderr)
        await asyncio.Future()
    finally:
        print("Ending nodes", file=sys.stderr)

@hookimpl
def infercore_launchers():
    return [Launcher("stalling", run)]
"""


def test_a_signal_during_the_start_lets_the_launcher_end_its_nodes(tmp_path):
    (tmp_path / "stalling.py").write_text(STALLING)
    (about := tmp_path / "stalling-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: stalling\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[infercore]\nstalling = stalling\n")
    with running("serve", "--port", 0, *STATEFUL, "--launcher", "stalling", env={"PYTHONPATH": str(tmp_path)}) as head:
        head.logged("Starting nodes")
        head.process.terminate()
        assert head.process.wait(60) == 0
        head.logged("Ending nodes")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "The here launcher failed. KeyError: 'colour'"),
        ({"launcher_options": {"colour": "red"}}, "has ended early"),
        ({"launcher_options": {"size": "1"}}, "no launcher option 'size'. This launcher has: colour"),
        ({"launcher": "typo"}, "No installed plugin has a launcher 'typo'"),
        ({"nodes": 9}, "8 layers, which is too few for 9 nodes"),
        ({"nodes": 2, "split": [0, 8]}, "a 0 and then 2 counts"),
        ({"split": [4, 4]}, "must be 0"),
        ({"peers": ["127.0.0.1"]}, "starts its own nodes"),
        ({"launcher": None, "nodes": 2}, "are for a launcher"),
        ({"launcher": None, "replicas": 2}, "Replicas need their nodes"),
        ({"launcher": None, "replicas": 3, "peers": ["127.0.0.1"]}, "need at least 2 peers"),
        ({"replicas": 0}, "from 1 to 256"),
    ],
)
async def test_a_fleet_that_cannot_be_is_refused(options, message):
    async def run(launch):
        launch.options["colour"]

    with pytest.raises((ConfigError, EngineError), match=message):
        await AsyncLLM(**with_launcher(run) | options).start()
