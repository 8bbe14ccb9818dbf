"""Carries a step through the stages, in order."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from infercore.contract import Batch, Capabilities, EngineError, InferenceEngine, RowOutput, Shard, StepResult
from infercore.runtime.scheduler import Plan

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A loaded engine and the layers that it runs."""

    engine: InferenceEngine
    engine_name: str
    shard: Shard
    capabilities: Capabilities
    node: str = "local"
    # asyncio's locks are fair, so batches pass every stage in the order that they entered the first.
    turn: asyncio.Lock = field(default_factory=asyncio.Lock, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.engine_name} engine (layers {self.shard.start_layer} to {self.shard.end_layer})"


class Pipeline:
    """Several plans may be in `run` at once, each at a different stage."""

    def __init__(self, stages: Sequence[Stage], vocab_size: int) -> None:
        self.stages = tuple(stages)
        self._vocab_size = vocab_size

    async def run(self, plan: Plan) -> tuple[RowOutput, ...]:
        """Return one output for each row, or raise an EngineError that names the stage at fault."""
        tokens = np.array(plan.tokens, dtype=np.int64)
        result = StepResult()
        failure: EngineError | None = None
        for stage in self.stages:
            async with stage.turn:
                if failure is None:
                    batch = Batch(stage.shard, plan.rows, tokens, result.hidden, plan.forks, plan.releases)
                    try:
                        result = await stage.engine.step(batch)
                        self._check(batch, result)
                    except (KeyboardInterrupt, SystemExit):
                        raise
                    except BaseException as error:  # such as a cancelled call inside the engine, or a panic in Rust
                        failure = EngineError(f"The {stage} failed: {str(error) or type(error).__name__}")
                        failure.__cause__ = error
                if failure is not None and plan.releases:
                    await _release(stage, plan.releases)
        if failure is not None:
            raise failure
        return result.outputs

    def _check(self, batch: Batch, result: StepResult) -> None:
        if not batch.shard.is_last_layer():
            if batch.rows and (result.hidden is None or len(result.hidden) != len(batch.tokens)):
                raise EngineError(f"It did not return one hidden state for each of {len(batch.tokens)} tokens.")
            return
        if len(result.outputs) != len(batch.rows):
            raise EngineError(f"It returned {len(result.outputs)} outputs for {len(batch.rows)} rows.")
        for row, output in zip(batch.rows, result.outputs, strict=True):
            if len(output.tokens) != (row.sampler is not None) or len(output.scores) != len(row.targets):
                raise EngineError("It did not return what a row asked for.")
            if not all(0 <= token < self._vocab_size for token in output.tokens):
                raise EngineError(f"It sampled {output.tokens}, outside a vocabulary of {self._vocab_size}.")


async def _release(stage: Stage, releases: tuple[str, ...]) -> None:
    """Deliver a failed batch's releases, since the batches behind it count on that room."""
    try:
        await stage.engine.step(Batch(stage.shard, (), np.empty(0, np.int64), releases=releases))
    except Exception as error:
        logger.warning("The %s could not free its cache: %s", stage, error)
