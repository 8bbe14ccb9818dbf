"""Rotary positions. Every kind of scaling comes down to a list of frequencies and a magnitude."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.config import Config

_Scaling: TypeAlias = Callable[[Array, Config], tuple[Array, float]]
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    """Turns dimension i of a head with dimension i + len(frequencies), by position times frequency i.

    The rotated dimensions are also multiplied by `magnitude`. Any others are left as they are.
    """

    frequencies: tuple[float, ...]
    magnitude: float = 1.0

    def tables(self, length: int) -> tuple[Array, Array]:
        """Return the cosines and the sines times `magnitude`, each float32 `[length, len(frequencies)]`."""
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(self.frequencies, dtype=np.float32))
        return np.cos(angles) * np.float32(self.magnitude), np.sin(angles) * np.float32(self.magnitude)


@dataclass(frozen=True)
class QueryScaling:
    """The query at a position is multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: int

    def table(self, length: int) -> Array:
        """Return each position's factor, as float32."""
        return np.asarray(1 + self.beta * np.log1p(np.arange(length) // self.period), np.float32)


@dataclass(frozen=True)
class LongContext:
    """LongRoPE's other frequencies, which hold for `length` positions."""

    length: int
    rotary: Rotary


def rope_settings(config: Config, theta: float = 10_000) -> Config:
    """Join `rope_parameters`, or the older `rope_scaling`, with what older configs keep beside them."""
    context = config.get("max_position_embeddings")
    beside = {
        "rope_theta": config.get("rope_theta", theta),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    }
    own = config.section("rope_scaling") or config.section("rope_parameters") or Config({})
    sizes = {_ORIGINAL: config.get(_ORIGINAL, own.get(_ORIGINAL, context)), "max_position_embeddings": context}
    return own.with_defaults(rope_type=own.get("type", "default"), **beside).with_values(**sizes)


def read_rotary(settings: Config, head_dim: int, *, is_long: bool = False) -> Rotary:
    """`settings` are from `rope_settings`."""
    size = int(head_dim * settings.number("partial_rotary_factor", 1))
    if size % 2 or not 0 < size <= head_dim:
        raise ModelError(f"config.json's partial_rotary_factor would turn {size} of a head's {head_dim} dimensions.")
    if settings.get("rope_type") == "proportional":  # the whole head's frequencies, of which the rest are zero
        whole = read_rotary(settings.with_values(rope_type="default", partial_rotary_factor=1), head_dim).frequencies
        factor = settings.number("factor", 1)
        return Rotary(tuple(each / factor * (i < size // 2) for i, each in enumerate(whole)))
    scale = partial(_longrope, which="long_factor") if is_long else settings.choice("rope_type", _SCALINGS, "default")
    frequencies, magnitude = scale(settings.number("rope_theta") ** -(np.arange(0, size, 2) / size), settings)
    return Rotary(tuple(frequencies.tolist()), magnitude)


def read_long_context(settings: Config, head_dim: int, stated: int) -> LongContext | None:
    if usable_context(settings, stated) >= stated or settings.get("long_factor") is None:
        return None
    return LongContext(stated, read_rotary(settings, head_dim, is_long=True))


def usable_context(settings: Config, stated: int) -> int:
    match settings.get("rope_type"):
        case "longrope":  # see `DecoderSpec.for_context`
            return min(stated, settings.count(_ORIGINAL))
        case "yarn":  # Qwen's instructions add the scaling, and leave the stated context as it was
            return max(stated, int(settings.count(_ORIGINAL) * _factor(settings)))
    return stated


def yarn_sharpening(settings: Config, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(_factor(settings), 1))


def _factor(settings: Config) -> float:
    return settings.number("factor", settings.count("max_position_embeddings", 1) / settings.count(_ORIGINAL))


def _llama3(frequencies: Array, settings: Config) -> tuple[Array, float]:
    """Slow the dimensions that rotated little in the original context, and keep those that rotated often."""
    turns = frequencies * settings.count(_ORIGINAL) / (2 * math.pi)
    kept = np.interp(turns, [settings.number("low_freq_factor"), settings.number("high_freq_factor")], [0, 1])
    return frequencies * (kept + (1 - kept) / settings.number("factor")), 1


def _yarn(frequencies: Array, settings: Config) -> tuple[Array, float]:
    """The same idea, but the ramp is over the dimensions' indexes, and the scores are sharpened."""
    factor, count, sharpening = _factor(settings), len(frequencies), partial(yarn_sharpening, settings)

    def index_of(turns: float) -> float:
        return count * math.log(settings.count(_ORIGINAL) / (2 * math.pi * turns), settings.number("rope_theta"))

    low, high = index_of(settings.number("beta_fast", 32)), index_of(settings.number("beta_slow", 1))
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    slowed = np.clip((np.arange(count) - low) / (high - low or 0.001), 0, 1)
    magnitude = sharpening(1)
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        magnitude = sharpening(settings.number("mscale")) / sharpening(settings.number("mscale_all_dim"))
    return frequencies * (1 - slowed + slowed / factor), settings.number("attention_factor", magnitude)


def _longrope(frequencies: Array, settings: Config, which: str = "short_factor") -> tuple[Array, float]:
    divisors = settings.get(which)
    if not isinstance(divisors, list) or len(divisors) != len(frequencies):
        raise ModelError(f"config.json needs a list of {len(frequencies)} numbers for {which}.")
    for name in ("short_mscale", "long_mscale"):
        settings.require(name, None)
    checked = [Config({which: divisor}).number(which) for divisor in divisors]
    magnitude = math.sqrt(1 + math.log(max(_factor(settings), 1), max(settings.count(_ORIGINAL), 2)))
    return frequencies / checked, settings.number("attention_factor", magnitude)


_SCALINGS: dict[str, _Scaling] = {
    "default": lambda frequencies, _: (frequencies, 1),
    "linear": lambda frequencies, settings: (frequencies / settings.number("factor"), 1),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
