"""Rotary positions. Every kind of scaling comes down to a list of frequencies."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from infercore.contract import Array
from infercore.models.config import Config


@dataclass(frozen=True)
class Rotary:
    """Turns dimension i of a head with dimension i + len(frequencies), by position times frequency i."""

    frequencies: tuple[float, ...]

    def tables(self, length: int) -> tuple[Array, Array]:
        """Return the cosines and the sines for `length` positions, each float32 `[length, len(frequencies)]`."""
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(self.frequencies, dtype=np.float32))
        return np.cos(angles), np.sin(angles)


def read_rotary(config: Config, head_dim: int) -> Rotary:
    """Read `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    scaling = config.section("rope_scaling") or config.section("rope_parameters") or Config({})
    config.require("partial_rotary_factor", 1)
    scaling.require("partial_rotary_factor", 1)
    theta = scaling.number("rope_theta", config.number("rope_theta", 10_000))
    scale = scaling.choice("rope_type", _SCALINGS, scaling.get("type", "default"))
    return Rotary(tuple(scale(theta ** -(np.arange(0, head_dim, 2) / head_dim), scaling).tolist()))


def _llama3(frequencies: Array, scaling: Config) -> Array:
    """Slow the dimensions that turned little in the original context, and keep those that turned often."""
    turns = frequencies * scaling.count("original_max_position_embeddings") / (2 * math.pi)
    kept = np.interp(turns, [scaling.number("low_freq_factor"), scaling.number("high_freq_factor")], [0, 1])
    scaled: Array = frequencies * (kept + (1 - kept) / scaling.number("factor"))
    return scaled


_SCALINGS: dict[str, Callable[[Array, Config], Array]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, scaling: frequencies / scaling.number("factor"),
    "llama3": _llama3,
}
