"""A token's log-probability under the model itself, before temperature and truncation."""

from dataclasses import dataclass

import numpy as np

from infercore.contract.arrays import Array


@dataclass(frozen=True)
class TokenLogprob:
    """`token` with its natural-log probability. `top` holds (id, log-probability) pairs, likeliest first."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()

    @classmethod
    def from_logits(cls, logits: Array, token: int, alternatives: int = 0) -> "TokenLogprob":
        """Score `token` against the logits `(V,)` of the position before it."""
        if not np.isfinite(greatest := np.float32(logits.max())):
            return cls(token, np.nan)  # which the runtime turns into its row's error
        shifted = logits.astype(np.float32) - greatest
        normaliser = float(np.log(np.exp(shifted).sum()))
        best: list[int] = []
        if count := min(alternatives, len(shifted)):
            best = sorted(np.argpartition(shifted, -count)[-count:].tolist(), key=lambda i: (-shifted[i], i))
        top = tuple((i, float(shifted[i]) - normaliser) for i in best)
        return cls(token, float(shifted[token]) - normaliser, top)
