"""Top-k, top-p and min-p, in that order. Each is a floor on the logit, so tied tokens stay or go together."""

import numpy as np

from infercore.contract import Array, SamplerSettings


def candidates(logits: Array, settings: SamplerSettings) -> Array:
    """Return the ids that may be sampled, given logits `(V,)` after temperature whose maximum is 0."""
    floor = -np.inf
    if 0 < settings.top_k < len(logits):
        floor = np.partition(logits, -settings.top_k)[-settings.top_k]
    if settings.top_p < 1:
        floor = _nucleus_floor(logits if floor == -np.inf else logits[logits >= floor], settings.top_p)
    if settings.min_p > 0:
        floor = max(floor, np.log(settings.min_p))
    return np.flatnonzero(logits >= floor)


def _nucleus_floor(logits: Array, top_p: float) -> float:
    weights = np.exp(logits)
    total = float(weights.sum())
    # Tokens below this weight together hold less than 1 - top_p, so they need no sorting.
    negligible = min((1 - top_p) * total / len(logits), 1.0)
    ranked = np.sort(logits[weights >= negligible])[::-1]
    reached = np.searchsorted(np.cumsum(np.exp(ranked), dtype=np.float64), top_p * total)
    return float(ranked[min(int(reached), len(ranked) - 1)])
