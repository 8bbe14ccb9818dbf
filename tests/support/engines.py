"""The stateful dummy, where a test can reach its engines."""

import asyncio
from dataclasses import replace

import numpy as np

import infercore_dummy
from infercore import AsyncLLM, EngineConfig, hookimpl
from infercore.models import Checkpoint
from infercore.plugins import Registry
from infercore_dummy import StatefulEngine


def registry_of(*specs):
    class Plugin:
        @hookimpl
        def infercore_engines(self):
            return specs

    registry = Registry()
    registry.register(Plugin())
    return registry


def engine_config(folder, cache_dir, **settings):
    """For one small engine, made by hand. With no folder, it is the stateful dummy's."""
    checkpoint = folder and Checkpoint(str(folder))
    sizes = {"threads": 1, "free_memory": 2**30, "max_context": 64, "max_sequences": 4}
    return EngineConfig(model_id="dummy-stateful", checkpoint=checkpoint, cache_dir=cache_dir, **sizes, **settings)


class Stateful(AsyncLLM):
    """`engines` has one engine for each stage. Keyword arguments that are engine options are passed as such."""

    def __init__(self, engine_class=StatefulEngine, model="dummy-stateful", **options):
        self.engines = []

        def create(config):
            self.engines.append(engine_class(config))
            return self.engines[-1]

        (spec,) = infercore_dummy.infercore_engines()
        own = {name: options.pop(name) for name in spec.options if name in options}
        registry = registry_of(replace(spec, create=create))
        super().__init__(model, engine="dummy", registry=registry, engine_options=own, **options)


class Poisoned(StatefulEngine):
    """An exclamation mark turns its sequence's whole cache to NaN, as an infinite embedding does."""

    def __init__(self, config):
        super().__init__(config)
        self.poisoned = set()

    def forward(self, batch, wanted):
        self.poisoned |= {row.sequence_id for row, span in batch.spans() if ord("!") in batch.tokens[span]}
        result = super().forward(batch, wanted)
        if batch.shard.is_last_layer():
            is_bad = [row.sequence_id in self.poisoned for row in batch.rows for _ in range(row.logit_count)]
            result[np.array(is_bad, bool)] = np.nan
        return result

    def copy_cache(self, source, target, length):
        self.poisoned |= {target} if source in self.poisoned else set()
        super().copy_cache(source, target, length)

    def move_cache(self, source, target, length):
        self.poisoned |= {target} if source in self.poisoned else set()
        super().move_cache(source, target, length)


class Allergic(Poisoned):
    """An exclamation mark makes its whole step raise."""

    def forward(self, batch, wanted):
        if ord("!") in batch.tokens:
            raise RuntimeError("no exclamations")
        return super().forward(batch, wanted)


async def until(condition):
    for _ in range(30_000):
        if condition():
            return
        await asyncio.sleep(0.001)
    raise AssertionError("The condition never held.")
