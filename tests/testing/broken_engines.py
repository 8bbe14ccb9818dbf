"""Run by test_conformance.py, in a pytest of its own, where most of these must fail."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import infercore_dummy
from infercore import Capabilities, EngineError, EngineSpec, InferenceEngine, RowOutput
from infercore.plugins import Registry
from infercore.testing import EngineConformance
from infercore_dummy.recurrent import RecurrentEngine
from infercore_numpy.engine import NumpyEngine
from tests.support.engines import registry_of


class FourMethods(InferenceEngine):
    """Sound, with the default `step`, and strict about its small limits."""

    async def load(self, shard):
        return Capabilities(max_sequences=3, prefill_chunk=50)

    def __init__(self, config):
        self.inner = NumpyEngine(config)

    async def encode(self, shard, prompt):
        return await self.inner.encode(shard, prompt)

    async def infer_tensor(self, request_id, shard, input_data):
        result = await self.inner.infer_tensor(request_id, shard, input_data)
        assert len(self.inner.caches) <= 3
        assert input_data.shape[1] <= 50
        return result

    async def sample(self, x, sampler=None):
        return await self.inner.sample(x, sampler)

    async def decode(self, shard, tokens):
        return await self.inner.decode(shard, tokens)

    async def release(self, request_id):
        await self.inner.release(request_id)


class WrongNorm(NumpyEngine):
    def norm(self, x, gain):
        return super().norm(x - x.mean(-1, keepdims=True), gain)


class NormsBetweenStages(NumpyEngine):
    def forward(self, batch, wanted):
        result = super().forward(batch, wanted)
        return result if batch.shard.is_last_layer() else result / result.std(-1, keepdims=True)


class TurnsFromZero(NumpyEngine):
    def attend(self, layer, row, qkv):
        tables = self.rotary
        self.rotary = [np.roll(table, row.start, axis=0) for table in tables]
        attended, self.rotary = super().attend(layer, row, qkv), tables
        return attended


class WrongOwnSample(NumpyEngine):
    async def sample(self, x, sampler=None):
        return x[:, 0].argmax(-1)


class SortsRows(NumpyEngine):
    def answer(self, batch, wanted):
        answers = dict(zip((row.sequence_id for row in batch.rows), super().answer(batch, wanted), strict=True))
        return tuple(answers[name] for name in sorted(answers))


class ForkSharesItsSource(NumpyEngine):
    def copy_cache(self, source, target, length):
        self.caches[target] = self.caches[source]


class NeverRewinds(NumpyEngine):
    def attend(self, layer, row, qkv):
        cached = len(self.caches.get(row.sequence_id, {}).get(layer, ()))
        return super().attend(layer, replace(row, start=cached), qkv)


class IgnoresRelease(FourMethods):
    async def release(self, request_id):
        pass


class Leaks(NumpyEngine):
    def drop_cache(self, sequence_id):
        pass


class OwnDice(FourMethods):
    async def sample(self, x, sampler=None):
        return (x[:, -1] + np.random.default_rng().gumbel(size=x.shape[-1])).argmax(-1)


class AlwaysGreedy(NumpyEngine):
    def answer(self, batch, wanted):
        logits = self.forward(batch, wanted)
        return tuple(RowOutput.from_logits(row, logits, int(logits[-1].argmax())) for row in batch.rows)


class ChangesRows(NumpyEngine):
    def answer(self, batch, wanted):
        return super().answer(replace(batch, rows=tuple(self.changed(row, batch) for row in batch.rows)), wanted)


class FirstRowsDice(ChangesRows):
    def changed(self, row, batch):
        return replace(row, sampler=batch.rows[0].sampler)


class SameNoiseEachStep(ChangesRows):
    def changed(self, row, batch):
        return replace(row, sampler=replace(row.sampler, position=row.length))


class Unsteered(ChangesRows):
    def changed(self, row, batch):
        return replace(row, sampler=replace(row.sampler, steering=None))


class NoAlternatives(ChangesRows):
    def changed(self, row, batch):
        return replace(row, logprobs=0)


class NeverGoesBack(RecurrentEngine):
    def load_snapshot(self, name, sequence_id, length):
        pass


class UsesUpASnapshot(RecurrentEngine):
    def load_snapshot(self, name, sequence_id, length):
        self.states[sequence_id] = self.states.pop(name, self.states[sequence_id])


class StartsAfreshWithoutAState(RecurrentEngine):
    async def step(self, batch):
        try:
            return await super().step(batch)
        except EngineError:
            rows = tuple(replace(row, start=0, restore=None) for row in batch.rows)
            return await super().step(replace(batch, rows=rows))


class ImportsNoState(RecurrentEngine):
    def write_cache(self, sequence_id, part, data, length):
        super().write_cache(sequence_id, part, np.zeros_like(data) if part.is_state else data, length)


def suite(plugin):
    """`plugin` is an engine's class, or a module's name."""

    class Suite(EngineConformance):
        @pytest.fixture
        def options(self):
            if plugin in RecurrentEngine.__subclasses__():
                spec = replace(*infercore_dummy.infercore_engines(), create=plugin)
                return {"engine": "dummy", "model": "dummy-recurrent", "registry": registry_of(spec)}
            if not isinstance(plugin, str):
                return {"engine": "numpy", "registry": registry_of(EngineSpec("numpy", plugin))}
            (registry := Registry()).register(import_module(plugin))
            return {"engine": "numpy", "registry": registry}

    return Suite


TestSound, TestEager = suite("infercore_numpy"), suite("eager_plugin")
for engine in [
    FourMethods,
    *FourMethods.__subclasses__(),
    *NumpyEngine.__subclasses__(),
    *ChangesRows.__subclasses__(),
    *RecurrentEngine.__subclasses__(),
]:
    globals()[f"Test{engine.__name__}"] = suite(engine)
