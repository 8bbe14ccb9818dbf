"""Drives one engine as the runtime would, but from plain functions."""

import asyncio
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from infercore.contract import Array, Batch, CachePart, EngineError, Fork, Row, SamplerSettings, Shard, StepResult
from infercore.llm import EngineFactory
from infercore.runtime.stage import Stage, open_stage
from infercore.sampling import NumpySampler, Steering

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Piece:
    """The positions of a sequence from `start` to the end of `text`. With no settings, it asks for no token."""

    sequence_id: str
    text: Sequence[int]
    start: int = 0
    settings: SamplerSettings | None = SamplerSettings()  # noqa: RUF009
    scores: bool = False
    alternatives: int = 0
    following: int | None = None
    steering: Steering | None = None
    drafts: int = 0
    restore: str | None = None
    save: str | None = None


@dataclass(frozen=True)
class Answer:
    """The token that came next, its log-probability, and those of the piece's own tokens after the first.

    `likeliest` are the alternatives that were asked for.
    """

    token: int | None
    logprobs: tuple[float, ...]
    likeliest: tuple[int, ...] = ()


@dataclass
class Rig:
    loop: asyncio.AbstractEventLoop
    stage: Stage
    vocab_size: int
    has_logits: bool

    def wait(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        return self.loop.run_until_complete(work)

    def step(
        self, *pieces: Piece, hidden: Array | None = None, forks: Sequence[Fork] = (), releases: Sequence[str] = ()
    ) -> StepResult:
        tokens = np.array([token for piece in pieces for token in piece.text[piece.start :]], np.int64)
        batch = Batch(self.stage.shard, tuple(map(self._row, pieces)), tokens, hidden, tuple(forks), tuple(releases))
        result = self.wait(self.stage.step(batch, self.vocab_size))
        if faults := [output.error for output in result.outputs if output.error is not None]:
            raise EngineError(faults[0])
        return result

    def answers(self, *pieces: Piece, **changes: Any) -> list[Answer]:
        return [
            Answer(
                next(iter(output.tokens), None),
                tuple(each.logprob for each in output.scores + output.logprobs),
                tuple(token for each in output.logprobs for token, _ in each.top),
            )
            for output in self.step(*pieces, **changes).outputs
        ]

    def prefill(self, piece: Piece) -> Answer:
        """Run a piece in chunks of the size that the engine asks for, and join their answers."""
        size, logprobs = self.stage.capabilities.prefill_chunk, list[float]()
        for start in range(piece.start, len(piece.text), size):
            is_last = start + size >= len(piece.text)
            # A chunk is scored up to the next one's first token.
            chunk = replace(
                piece, text=piece.text[: start + size], start=start, settings=piece.settings if is_last else None
            )
            chunk = chunk if start == piece.start else replace(chunk, restore=None, save=None)
            (answer,) = self.answers(replace(chunk, following=None if is_last else piece.text[start + size]))
            logprobs += answer.logprobs
        return replace(answer, logprobs=tuple(logprobs))

    def cold(self, text: Sequence[int], settings: SamplerSettings = SamplerSettings()) -> Answer:  # noqa: B008
        """The answer to `text` from an empty cache, with nothing else in the batch."""
        answer = self.prefill(Piece("cold", text, settings=settings))
        self.step(releases=["cold"])
        return answer

    def infer(self, request_id: str, data: Any) -> Array:
        """`infer_tensor`, with the first dimension added and taken away."""
        inputs = np.asarray(data)[None]
        return np.array(self.wait(self.stage.engine.infer_tensor(request_id, self.stage.shard, inputs))[0])

    def export(self, name: str, part: CachePart) -> Array:
        return self.wait(self.stage.engine.export_cache(name, part))

    def restore(self, sequence_id: str, parts: Mapping[CachePart, Array], length: int) -> None:
        for part, data in parts.items():
            self.wait(self.stage.engine.import_cache(sequence_id, part, data, length))

    def _row(self, piece: Piece) -> Row:
        length, position = len(piece.text) - piece.start, len(piece.text) - piece.drafts
        sampler = None if piece.settings is None else NumpySampler(piece.settings, position, piece.steering)
        after = () if piece.following is None else (piece.following,)
        targets = (*piece.text[piece.start + 1 :], *after) if piece.scores and self.has_logits else ()
        logprobs = piece.alternatives if self.has_logits else None
        row = Row(piece.sequence_id, piece.start, length, sampler, targets, logprobs, drafts=piece.drafts)
        return replace(row, restore=piece.restore, save=piece.save)


@contextmanager
def rigged(factory: EngineFactory, shard: Shard, *, snapshots: bool = False) -> Iterator[Rig]:
    model, resources = factory.config.checkpoint, AsyncExitStack()
    vocab_size = model.spec.vocab_size if model else factory.model.vocab_size  # type: ignore[union-attr]
    with closing(asyncio.new_event_loop()) as loop:
        try:
            config = replace(factory.config, snapshots=snapshots)
            stage = loop.run_until_complete(open_stage(factory.spec, config, shard, resources))
            yield Rig(loop, stage, vocab_size, stage.capabilities.logits and getattr(factory.model, "has_logits", True))
        finally:
            loop.run_until_complete(resources.aclose())
            loop.run_until_complete(loop.shutdown_default_executor())
