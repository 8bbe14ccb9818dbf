"""One batch on its way through a cluster."""

from dataclasses import dataclass, field, replace

import numpy as np

from infercore.contract import Array, Fork, Row, RowOutput


@dataclass(frozen=True)
class Tally:
    """A stage's account of itself after a step: its time at work in this epoch, and the sequences that it caches."""

    busy_seconds: float = 0.0
    sequences: int = 0


@dataclass(frozen=True)
class Step:
    """Each new wiring of the stages is an `epoch`, and steps are numbered from 1 within it.

    A failed step travels on, so that the later stages get its releases and the order of steps holds.
    `failed_at` counts the stages that it had passed before, and `failed_rank` is the member of that stage at fault.
    If it `is_fatal`, that stage has lost its caches.
    """

    epoch: int
    number: int
    rows: tuple[Row, ...] = ()
    tokens: Array = field(default_factory=lambda: np.empty(0, np.int64))
    hidden: Array | None = None
    forks: tuple[Fork, ...] = ()
    releases: tuple[str, ...] = ()
    outputs: tuple[RowOutput, ...] = ()
    error: str | None = None
    tallies: tuple[Tally, ...] = ()
    failed_at: int = 0
    is_fatal: bool = False
    failed_rank: int = 0

    def failed(self, error: str) -> "Step":
        kept = Step(self.epoch, self.number, releases=self.releases, tallies=self.tallies)
        return replace(kept, error=error, failed_at=len(self.tallies))
