"""One loaded engine, whose every failure becomes an error that names it."""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

import numpy as np

from infercore.contract import (
    Batch,
    Capabilities,
    ConfigError,
    EngineError,
    InferenceEngine,
    Row,
    RowOutput,
    Shard,
    StepResult,
    UnavailableError,
)
from infercore.engine import EngineConfig
from infercore.plugins import EngineSpec
from infercore.plugins.registry import blamed_on

logger = logging.getLogger(__name__)

LOCAL = "local"
"""The name of the node that schedules."""


@dataclass(frozen=True, kw_only=True)
class StageInfo:
    """What the head node knows of a stage, wherever it runs."""

    engine_name: str
    shard: Shard
    capabilities: Capabilities
    node: str = LOCAL

    def __str__(self) -> str:
        return f"{self.engine_name} engine (layers {self.shard.start_layer} to {self.shard.end_layer})"


@dataclass(frozen=True, kw_only=True)
class Stage(StageInfo):
    """A stage in this process."""

    engine: InferenceEngine

    async def step(self, batch: Batch, vocab_size: int) -> StepResult:
        """Run a batch, or raise an EngineError, after which its releases still happen, or an UnavailableError."""
        try:
            result = await self.engine.step(batch)
            if batch.shard.is_last_layer():
                check_outputs(batch.rows, result.outputs, vocab_size)
            elif batch.rows and (not isinstance(result.hidden, np.ndarray) or len(result.hidden) != len(batch.tokens)):
                raise EngineError(
                    f"It did not return an array with one hidden state for each of {len(batch.tokens)} tokens."
                )
        except (KeyboardInterrupt, SystemExit, UnavailableError):
            raise
        except BaseException as error:  # such as a cancelled call inside the engine, or a panic in Rust
            await self.release(batch.releases)
            raise EngineError(f"The {self} failed: {str(error) or type(error).__name__}") from error
        return result

    async def release(self, releases: tuple[str, ...]) -> None:
        """Deliver releases without their batch. The batches behind a failed one count on that room."""
        try:
            if releases:
                await self.engine.step(Batch(self.shard, (), np.empty(0, np.int64), releases=releases))
        except UnavailableError:
            pass  # its caches are lost anyway
        except Exception as error:
            logger.warning("The %s could not free its cache: %s", self, error)


async def open_stage(spec: EngineSpec, config: EngineConfig, shard: Shard, resources: AsyncExitStack) -> Stage:
    """Make an engine and load it. Closing `resources` frees it, after an error too."""
    with blamed_on(spec):
        engine = spec.create(config)
        resources.push_async_callback(engine.close)
        capabilities = await engine.load(shard)
    if not isinstance(capabilities, Capabilities):
        raise EngineError(f"The {spec.name} engine's load must return Capabilities, not {capabilities!r}.")
    if capabilities.generates is not None and shard.get_layer_count() < shard.n_layers:
        raise ConfigError(f"This model of the {spec.name} engine generates by itself, so it cannot be split.")
    return Stage(engine=engine, engine_name=spec.name, shard=shard, capabilities=capabilities)


def check_outputs(rows: Sequence[Row], outputs: Sequence[RowOutput], vocab_size: int) -> None:
    """Raise an EngineError unless the last stage answered each row as it was asked."""
    if len(outputs) != len(rows):
        raise EngineError(f"It returned {len(outputs)} outputs for {len(rows)} rows.")
    for row, output in zip(rows, outputs, strict=True):
        least = int(row.sampler is not None)
        if not least <= len(output.tokens) <= least + row.drafts or len(output.scores) != len(row.targets):
            raise EngineError("It did not return what a row asked for.")
        for token in output.tokens:
            if not 0 <= token < vocab_size:
                raise EngineError(f"It sampled {output.tokens}, outside a vocabulary of {vocab_size}.")
