"""One loaded engine, whose every failure becomes an error that names it."""

import logging
import math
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
NOT_A_NUMBER = "The model gave numbers that are not finite. Its weights may be damaged."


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
                return StepResult(outputs=checked_outputs(batch.rows, result.outputs, vocab_size, f"The {self} failed"))
            if batch.rows and (not isinstance(result.hidden, np.ndarray) or len(result.hidden) != len(batch.tokens)):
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


def checked_outputs(
    rows: Sequence[Row], outputs: Sequence[RowOutput], vocab_size: int, source: str
) -> tuple[RowOutput, ...]:
    """Give an error that names `source` to each row that has failed, or was not answered as it was asked."""
    if len(outputs) != len(rows):
        raise EngineError(f"It returned {len(outputs)} outputs for {len(rows)} rows.")
    return tuple(
        [
            output if (fault := _fault_in(row, output, vocab_size)) is None else RowOutput(error=f"{source}: {fault}")
            for row, output in zip(rows, outputs, strict=True)
        ]
    )


def _fault_in(row: Row, output: RowOutput, vocab_size: int) -> str | None:
    if output.error is not None:
        return output.error
    least, count = int(row.sampler is not None), len(output.tokens)
    is_asked = least <= count <= least + row.drafts and len(output.scores) == len(row.targets)
    if not (is_asked and len(output.logprobs) <= count) or (row.pooled and output.pooled is None):
        return "It did not return what a row asked for."
    if row.pooled and output.pooled is not None:
        return None if np.isfinite(output.pooled).all() else NOT_A_NUMBER
    for token in output.tokens:
        if not 0 <= token < vocab_size:
            return f"It sampled {output.tokens}, outside a vocabulary of {vocab_size}."
    return NOT_A_NUMBER if (output.logprobs or output.scores) and has_nan(output) else None


def has_nan(output: RowOutput) -> bool:
    """Plus infinity counts too. Minus infinity is a probability of 0."""
    values = (*output.logprobs, *output.scores)
    return not all(each.logprob + sum([logprob for _, logprob in each.top]) < math.inf for each in values)
