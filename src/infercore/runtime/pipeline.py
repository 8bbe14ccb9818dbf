"""Carries a step through the stages, in order."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import Protocol

import numpy as np

from infercore.contract import Batch, CacheLayout, Capabilities, EngineError, RowOutput, StepResult, UnavailableError
from infercore.runtime.plan import Limits, Plan
from infercore.runtime.stage import Stage, StageInfo


class Pipeline(Protocol):
    """Several plans may be in `run` at once. They pass every stage in the order that they entered."""

    steps: int
    """How many plans with rows have come back."""

    @property
    def stages(self) -> Sequence[StageInfo]: ...

    @property
    def busy_seconds(self) -> Sequence[float]:
        """Each stage's time at work."""

    async def run(self, plan: Plan) -> tuple[RowOutput, ...]:
        """Return one output for each row, or raise an UnavailableError, or an EngineError that names the stage."""


class LocalPipeline:
    """Stages in this process, with no socket and no serialisation."""

    def __init__(self, stages: Sequence[Stage], vocab_size: int) -> None:
        self.stages = tuple(stages)
        self.steps, self.busy_seconds = 0, [0.0] * len(stages)
        self._turns = [asyncio.Lock() for _ in stages]  # these are fair, which keeps the order
        self._vocab_size = vocab_size

    async def run(self, plan: Plan) -> tuple[RowOutput, ...]:
        tokens = np.array(plan.tokens, dtype=np.int64)
        result = StepResult()
        failure: Exception | None = None
        for index, stage in enumerate(self.stages):
            async with self._turns[index]:
                if failure is not None:
                    await stage.release(plan.releases)
                    continue
                batch = Batch(stage.shard, plan.rows, tokens, result.hidden, plan.forks, plan.releases)
                started = time.perf_counter()
                try:
                    result = await stage.step(batch, self._vocab_size)
                except (EngineError, UnavailableError) as error:
                    failure = error
                self.busy_seconds[index] += time.perf_counter() - started
        self.steps += bool(plan.rows)
        if failure is not None:
            raise failure
        return result.outputs

    @asynccontextmanager
    async def between_steps(self) -> AsyncIterator[None]:
        """Have every stage to oneself, after the plans that have entered and before any that enter later."""
        async with AsyncExitStack() as held:
            for turn in self._turns:
                await held.enter_async_context(turn)
            yield


def limits_of(stages: Sequence[StageInfo], context_length: int, max_sequences: int, max_queue: int) -> Limits:
    """Return what all the stages together allow."""
    able = [stage.capabilities for stage in stages]
    costs = [each.draft_cost for each in able if each.rewind and each.draft_cost is not None]
    has_costs = len(costs) == len(able)
    return Limits(
        kv_tokens=min(each.kv_tokens or context_length * max_sequences for each in able),
        max_sequences=min(max_sequences, *(each.max_sequences or max_sequences for each in able)),
        max_queue=max_queue,
        prefill_chunk=min(each.prefill_chunk for each in able),
        fork=all(each.fork for each in able),
        depth=len(stages),
        draft_cost=max(costs) if has_costs else None,
        prompt_cost=max(each.prompt_cost or each.draft_cost or 0 for each in able) if has_costs else None,
        context_cost=max(each.context_cost for each in able),
        draft_rows=min(each.draft_rows or max_sequences for each in able),
        steered_drafts=able[-1].steered_drafts,
        runs_ahead=len(able) == 1 and able[0].runs_ahead,
        whole_prompts=any(each.whole_prompts for each in able),
        cache=_common_layout([each.cache for each in able]),
    )


def common_capabilities(members: Sequence[Capabilities]) -> Capabilities:
    """Return those of a group, whose members have the same engine and slices of the same layers."""
    leader, *followers = members
    if not followers:
        return leader
    return replace(
        leader,
        kv_tokens=min(filter(None, (each.kv_tokens for each in members)), default=None),
        max_sequences=min(filter(None, (each.max_sequences for each in members)), default=None),
        prefill_chunk=min(each.prefill_chunk for each in members),
        draft_cost=max(filter(None, (each.draft_cost for each in members)), default=leader.draft_cost),
        cache=_common_layout([each.cache for each in members]),
    )


def _common_layout(layouts: list[CacheLayout]) -> CacheLayout:
    lengths = (each.trimmable_length for each in layouts if each.trimmable_length is not None)
    return CacheLayout(
        block_size=math.lcm(*(each.block_size for each in layouts)),
        shares_blocks=all(each.shares_blocks for each in layouts),
        spare_sequences=min(each.spare_sequences for each in layouts),
        trimmable_length=min(lengths, default=None),
        pools=tuple(dict.fromkeys(pool for each in layouts for pool in each.pools)),
    )
