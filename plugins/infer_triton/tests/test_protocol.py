"""The client and the host with no Triton between them, so that the host can have any engine that is installed here."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from infercore import Capabilities, ConfigError
from infercore.contract import CacheLayout, MemoryPool
from infercore.llm import EngineFactory
from infercore.testing import conformance
from infercore.testing.checkpoint import WINDOWED, write_checkpoint, write_hybrid
from infercore.testing.rig import rigged
from infercore_triton import messages
from infercore_triton.client.stage import _holds_as_much
from infercore_triton.hosted.stage import Host
from infercore_triton.messages import PROTOCOL, REPLY, REQUEST, Message

pytestmark = pytest.mark.slow

MACHINE = {"engine": "mlx", "memory": "200MB"}
JOB = {"dtype": "float32", "max_context": 320}


class Direct:
    """In place of a `Server`."""

    def __init__(self, model, url, name):
        self._host = Host({"model": str(model), "lease_seconds": "600", **MACHINE})

    async def signature(self):
        return SimpleNamespace(inputs=[REQUEST])

    async def infer(self, inputs):
        return {REPLY: await self._host.answer(inputs[REQUEST], lambda: False)}

    async def close(self):
        await self._host.close()


@pytest.fixture(params=[write_hybrid, partial(write_checkpoint, **WINDOWED)], ids=["state", "window"])
def factories(request, tmp_path, monkeypatch):
    """For the engine behind the host, and for the same engine by itself."""
    model = request.param(tmp_path)
    monkeypatch.setattr("infercore_triton.client.engine.Server", partial(Direct, model))
    return EngineFactory(model, engine="triton", **JOB), EngineFactory(model, **MACHINE, **JOB)


@pytest.mark.parametrize("snapshots", [False, True])
def test_the_client_learns_the_hosted_engines_layers_and_cache(factories, snapshots):
    hosted, own = factories
    with rigged(hosted, hosted.whole, snapshots=snapshots) as far, rigged(own, own.whole, snapshots=snapshots) as near:
        able, expected = far.stage.capabilities, near.stage.capabilities
        assert (able.cache, able.fork, able.kv_tokens) == (expected.cache, expected.fork, expected.kv_tokens)
        assert far.wait(far.stage.engine.estimate()).layers == near.wait(own.estimate()).layers


def test_a_hosted_stage_goes_back_to_snapshots(factories):
    with rigged(factories[0], factories[0].whole, snapshots=True) as rig:
        conformance.EngineConformance().test_going_back_to_a_snapshot_equals_a_cold_run(rig)


def test_another_version_of_the_protocol_is_refused_with_what_to_do(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(messages, "PROTOCOL", 1)
        older = Message({"call": "estimate"}).pack()
    with pytest.raises(ConfigError, match=f"protocol 1 and one {PROTOCOL}. Give both the same infercore-triton"):
        Message.unpack(older)


def test_a_pool_that_has_shrunk_is_a_smaller_cache():
    first = Capabilities(kv_tokens=100, cache=CacheLayout(pools=(MemoryPool(capacity=1000),)))
    for capacity, is_enough in ((950, True), (500, False)):
        now = replace(first, cache=CacheLayout(pools=(MemoryPool(capacity=capacity),)))
        assert _holds_as_much(now, first) is is_enough
