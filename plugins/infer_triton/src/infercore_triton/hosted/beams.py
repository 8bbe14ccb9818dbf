"""Beam search for FauxPilot's tensors. The engine holds one sequence, which goes back to where two beams part."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np

from infercore import Batch, Capabilities, InferenceEngine, Row, SamplerSettings, Shard, TokenLogprob
from infercore.contract import Array
from infercore.sampling import Beam, BeamSearch
from infercore_triton.hosted.orders import Order


@dataclass
class _Logits:
    """A sampler that only keeps what it is given."""

    settings: SamplerSettings
    position: int
    is_steered: bool = True
    kept: Array = field(default_factory=lambda: np.empty(0))

    def sample(self, logits: Array) -> Array:
        self.kept = np.array(logits, np.float64).reshape(-1, logits.shape[-1])[-1]
        return np.zeros(1, np.int64)


class Searcher:
    """It is for the caller to release `sequence` afterwards."""

    def __init__(self, engine: InferenceEngine, shard: Shard, able: Capabilities, sequence: str, order: Order) -> None:
        self._engine, self._shard, self._able, self._sequence, self._order = engine, shard, able, sequence, order
        self._cached: list[int] = []

    async def best(self, is_cancelled: Callable[[], bool]) -> list[list[TokenLogprob]]:
        """Return as many answers as the width, best first, without their end ids."""
        order = self._order
        search = BeamSearch(order.beam_width, order.max_tokens, order.length_penalty, order.diversity_rate)
        while search.live and not is_cancelled():
            texts = {beam: [*order.prompt, *(step.token for step in beam.steps())] for beam in search.live}
            following = {beam: await self._following(texts[beam]) for beam in sorted(texts, key=texts.__getitem__)}
            candidates = search.extend(following[beam] for beam in search.live)
            search.advance(candidates, [*map(self._has_ended, candidates)])
        found = search.finished or [Beam()]
        beams = (found[min(rank, len(found) - 1)] for rank in range(order.beam_width))
        return [[step for step in beam.steps() if step.token not in order.end_ids] for beam in beams]

    def _has_ended(self, beam: Beam) -> bool:
        order = self._order
        tail = [step.token for step in beam.steps(max(map(len, order.stop_words), default=1))]
        return tail[-1] in order.end_ids or order.stops_after(tail)

    async def _following(self, text: list[int]) -> list[TokenLogprob]:
        order, allowed = self._order, self._order.allowed(text)
        logits, seen = await self._logits(text), np.unique(text)
        logits[seen] *= np.where(logits[seen] < 0, order.repetition_penalty, 1 / order.repetition_penalty)
        logprobs = np.where(allowed, (logits - np.logaddexp.reduce(logits))[: len(allowed)], -np.inf)
        best = np.argsort(-logprobs, kind="stable")[: order.beam_width + len(order.end_ids) + len(order.stop_words)]
        return [TokenLogprob(int(token), float(logprobs[token])) for token in best if allowed[token]]

    async def _logits(self, text: list[int]) -> Array:
        kept = len([*takewhile(bool, map(eq, self._cached, text[:-1]))])
        if kept < len(self._cached) and not (self._able.rewind and self._able.cache.trimmable_length is None):
            await self._engine.step(Batch(self._shard, (), np.empty(0, np.int64), releases=(self._sequence,)))
            kept = 0
        logits = _Logits(self._order.settings, len(text))
        for start in range(kept, len(text), size := self._able.prefill_chunk):
            chunk = np.array(text[start : start + size], np.int64)
            row = Row(self._sequence, start, len(chunk), logits if start + size >= len(text) else None)
            await self._engine.step(Batch(self._shard, (row,), chunk))
        self._cached = text
        return logits.kept
