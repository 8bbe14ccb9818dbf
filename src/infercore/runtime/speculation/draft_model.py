"""A small model on the head node that drafts for the served one."""

import asyncio
import logging
import sys
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from infercore.contract import Batch, EngineError, Fork, Row, RowOutput, UnavailableError
from infercore.runtime.plan import Plan
from infercore.runtime.speculation.policy import Speculation
from infercore.runtime.stage import Stage
from infercore.sampling import NumpySampler

logger = logging.getLogger(__name__)

_MOST_FAILURES = 3  # each costs it every cache, which it then computes again
_USUAL_LAG = 2  # the last token, and the one before it if a whole draft was accepted


class DraftModel:
    """Its caches follow the plans' forks and releases. It draws with the served model's noise, so that they agree more.

    Every draft is checked. So where this has no room, or fails, a plan goes on with the drafts that it had.
    """

    def __init__(self, stage: Stage, speculation: Speculation, vocab_size: int, max_sequences: int) -> None:
        self._stage, self.speculation, self._vocab_size = stage, speculation, vocab_size
        self._max_sequences = max_sequences
        self._lengths: dict[str, int] = {}  # of each cache, as far as it may be right
        self._is_stale, self._failures = False, 0
        self._turn = asyncio.Lock()  # it is fair, which keeps the plans in order

    def forget(self) -> None:
        """The scheduler has dropped every cache."""
        self._is_stale = True

    async def fill(self, plan: Plan) -> Plan:
        async with self._turn:
            try:
                await self._follow(plan)
                return await self._drafted(plan)
            except (EngineError, UnavailableError) as error:
                if not self._is_stale:  # or else the step was cancelled
                    self._count_failure(error)
                self._is_stale = True
                return plan

    def _count_failure(self, error: Exception) -> None:
        logger.log(logging.DEBUG if self._failures else logging.WARNING, "The draft model failed: %s", error)
        self._failures += 1
        if self._failures == _MOST_FAILURES:
            logger.warning("The draft model keeps failing, and is no longer used.")
            self.speculation.model_reach = 0

    async def _follow(self, plan: Plan) -> None:
        lengths = self._lengths
        if self._is_stale:
            await self._stage.release(tuple(lengths))
            lengths.clear()
            self._is_stale = False
        forks, ending = [], [name for name in plan.releases if name in lengths]
        for fork in plan.forks if self._stage.capabilities.fork else ():
            if length := min(fork.length, lengths.get(fork.source, 0)):
                forks.append(Fork(fork.source, fork.target, length))
                lengths[fork.target] = length
        for row in plan.rows:
            if row.sequence_id in lengths:  # past its start are rejected drafts. It is now the most recently used.
                lengths[row.sequence_id] = min(lengths.pop(row.sequence_id), row.start)
        if (releases := (*ending, *self._evicted(plan, ending))) or forks:
            await self._step((), [], tuple(forks), releases)
            for name in releases:
                lengths.pop(name, None)

    def _evicted(self, plan: Plan, ending: list[str]) -> list[str]:
        """The served model may keep many more finished sequences than this one has room for."""
        needs = {row.sequence_id: row.start + row.length for row in plan.rows}
        others = {name: length for name, length in self._lengths.items() if name not in needs and name not in ending}
        spare = (self._stage.capabilities.kv_tokens or sys.maxsize) - sum(needs.values()) - sum(others.values())
        evicted: list[str] = []
        for name, length in others.items():
            if spare >= 0 and len(needs) + len(others) - len(evicted) <= self._max_sequences:
                break
            evicted.append(name)
            spare += length
        return evicted

    async def _drafted(self, plan: Plan) -> Plan:
        tokens, offset = list(plan.tokens), 0
        pending: list[tuple[Row, int, list[int]]] = []  # each row to draft for, its drafts' place, and what to feed
        for sequence, row in zip(plan.sequences, plan.rows, strict=True):
            end, offset = row.start + row.length - row.drafts, offset + row.length
            wants_drafts = row.sequence_id in plan.to_draft
            may_want = (not sequence.steering or sequence.steering.advances) and sequence.max_length > len(
                sequence.tokens
            ) + 1
            if (wants_drafts or (may_want and end - row.start > 1)) and self._has_room(row):
                await self._read(row.sequence_id, sequence.tokens, end - _USUAL_LAG * wants_drafts)
                if wants_drafts:
                    pending.append(
                        (row, offset - row.drafts, sequence.tokens[self._lengths.get(row.sequence_id, 0) : end])
                    )
        made = 0
        while pending:
            rows = []
            for row, _, new in pending:
                assert row.sampler is not None
                start = self._lengths.get(row.sequence_id, 0)
                rows.append(Row(row.sequence_id, start, len(new), NumpySampler(row.sampler.settings, start + len(new))))
            outputs = await self._step(rows, [token for _, _, new in pending for token in new])
            for (_, place, new), output in zip(pending, outputs, strict=True):
                tokens[place + made], new[:] = output.tokens[0], output.tokens
            made += 1
            pending = [each for each in pending if each[0].drafts > made]
        return replace(plan, tokens=tokens)

    def _has_room(self, row: Row) -> bool:
        end, room = row.start + row.length, self._stage.capabilities.kv_tokens
        others = sum(self._lengths.values()) - self._lengths.get(row.sequence_id, 0)
        return end <= self.speculation.model_reach and (room is None or others + end <= room)

    async def _read(self, sequence_id: str, tokens: list[int], end: int) -> None:
        for start in range(self._lengths.get(sequence_id, 0), end, size := self._stage.capabilities.prefill_chunk):
            chunk = tokens[start : min(start + size, end)]
            await self._step([Row(sequence_id, start, len(chunk))], chunk)

    async def _step(
        self, rows: Sequence[Row], tokens: list[int], forks: tuple[Fork, ...] = (), releases: tuple[str, ...] = ()
    ) -> tuple[RowOutput, ...]:
        self._lengths.update(
            (row.sequence_id, row.start + row.length) for row in rows
        )  # first, so a failure frees them
        batch = Batch(self._stage.shard, tuple(rows), np.array(tokens, np.int64), None, forks, releases)
        outputs = (await self._stage.step(batch, self._vocab_size)).outputs
        if (fault := next((each.error for each in outputs if each.error is not None), None)) is not None:
            raise EngineError(fault)
        return outputs
