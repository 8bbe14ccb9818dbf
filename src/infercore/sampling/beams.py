"""Beam search, as `transformers` does it with `early_stopping=False`. It runs no model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from infercore.contract import TokenLogprob


@dataclass(frozen=True, eq=False)
class Beam:
    """An answer so far: its `parent` and one more token. `total` is its log-probability. The first has no token."""

    parent: "Beam | None" = field(default=None, repr=False)
    last: TokenLogprob | None = None
    length: int = 0
    total: float = 0.0

    def steps(self, most: float = math.inf) -> list[TokenLogprob]:
        """Return its tokens in order, or only the last so many."""
        found, beam = list[TokenLogprob](), self
        while beam.parent is not None and beam.last is not None and len(found) < most:
            found.append(beam.last)
            beam = beam.parent
        return found[::-1]


class BeamSearch:
    """While there are `live` beams, get the likeliest tokens after each, `extend` them, and `advance`.

    Attributes:
        finished: The best answers so far, best first.
    """

    def __init__(self, width: int, max_tokens: int, length_penalty: float = 1, diversity_rate: float = 0) -> None:
        self._width, self._max_tokens = width, max_tokens
        self._length_penalty, self._diversity_rate = length_penalty, diversity_rate
        self.live, self.finished = ([Beam()], []) if max_tokens else (list[Beam](), [Beam()])

    def score(self, beam: Beam) -> float:
        return beam.total / math.pow(max(beam.length, 1), self._length_penalty)

    def extend(self, following: Iterable[Sequence[TokenLogprob]]) -> list[Beam]:
        """Take each live beam's next tokens, likeliest first, and return them all as beams, best first.

        The diversity rate is Li and Jurafsky's, from "A Simple, Fast Diverse Decoding Algorithm".
        """
        ranked = [
            (beam.total + step.logprob - rank * self._diversity_rate, beam, step)
            for beam, steps in zip(self.live, following, strict=True)
            for rank, step in enumerate(steps)
        ]
        ranked.sort(key=lambda each: -each[0])
        return [Beam(beam, step, beam.length + 1, beam.total + step.logprob) for _, beam, step in ranked]

    def advance(self, candidates: Sequence[Beam], have_ended: Sequence[bool]) -> None:
        """Take what `extend` returned, and whether each one's last token ends its answer."""
        ended = {beam: end or beam.length >= self._max_tokens for beam, end in zip(candidates, have_ended, strict=True)}
        finished = [*self.finished, *(beam for beam in candidates[: self._width] if ended[beam])]
        self.finished = sorted(finished, key=self.score, reverse=True)[: self._width]
        self.live = [beam for beam in candidates if not ended[beam]][: self._width]
        best = max(map(self.score, self.live), default=-math.inf)
        if len(self.finished) == self._width and best <= self.score(self.finished[-1]):
            self.live = []
