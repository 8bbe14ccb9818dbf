"""Counts what has been asked and answered, since the start."""

import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)


@dataclass
class Durations:
    """`counts[i]` are those up to `BOUNDS_S[i]` and over the bound before it. The last are over every bound."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    seconds: float = 0

    def add(self, seconds: float, parts: int = 1) -> None:
        """Count `parts` equal durations that took `seconds` together."""
        self.counts[bisect_left(BOUNDS_S, seconds / parts)] += parts
        self.seconds += seconds


@dataclass
class Meter:
    """The tokens are counted as in `Usage`. `endings` has each finish reason, and `cancelled` and `error`."""

    started_at: float = field(default_factory=time.time)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    endings: Counter[str] = field(default_factory=Counter)
    first_token: Durations = field(default_factory=Durations)
    between_tokens: Durations = field(default_factory=Durations)
