"""Restates a file's RoPE keys, and the tensors that hold its factors, as a config's `rope_parameters`."""

import logging
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from infercore import ModelError
from infercore_gguf.metadata import Metadata

logger = logging.getLogger("infercore.gguf")

FREQUENCIES, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
FACTOR_TENSORS = (FREQUENCIES, _SHORT, _LONG)
MOST_CONTEXT = 2**24

Factors: TypeAlias = Mapping[str, list[float]]
_ORIGINAL = "original_max_position_embeddings"
_SCALING = "{arch}.rope.scaling"
_KINDS = ("none", "linear", "yarn", "longrope")


def read_base(metadata: Metadata, key: str) -> float:
    return metadata.number(key, 2, 1e15, 10_000.0)


def read_rope(metadata: Metadata, factors: Factors, head_dim: int, context: int, *, in_part: bool) -> dict[str, Any]:
    """`factors` are those of `FACTOR_TENSORS` that the file has. `in_part` lets RoPE leave some of a head alone."""
    size = metadata.count("{arch}.rope.dimension_count", head_dim, head_dim, least=2 if in_part else head_dim)
    if size % 2:
        raise ModelError(f"{metadata.file} has RoPE on {size} dimensions, an odd number. Fetch or convert it again.")
    for name, divisors in factors.items():
        if len(divisors) != size // 2 or not all(1e-6 < each < 1e9 for each in divisors):
            raise ModelError(
                f"{metadata.file} needs {size // 2} positive numbers in {name}. Fetch or convert it again."
            )
    return {
        "rope_theta": read_base(metadata, "{arch}.rope.freq_base"),
        "partial_rotary_factor": math.nextafter(size / head_dim, 1),  # the core rounds its product down
        **_scaling(metadata, factors, context),
    }


def read_original(metadata: Metadata, context: int) -> int:
    """Return the context that the model had before RoPE was scaled."""
    return metadata.count(f"{_SCALING}.original_context_length", MOST_CONTEXT, context, least=0) or context


def read_mscale(metadata: Metadata, rope: Mapping[str, Any]) -> float:
    """Return what the file has of YaRN's `mscale_all_dim`, or 0. `rope` is from `read_rope`."""
    stated = metadata.number(f"{_SCALING}.yarn_log_multiplier", 0, 100, 0.0)
    return stated if rope["rope_type"] == "yarn" else 0


def _scaling(metadata: Metadata, factors: Factors, context: int) -> dict[str, Any]:
    if (kind := metadata.get(f"{_SCALING}.type", str, "linear")) not in _KINDS:
        raise ModelError(
            f"{metadata.file} has the RoPE scaling {kind[:40]!r}. infercore supports: {', '.join(_KINDS)}."
        )
    stated = [key for key in (f"{_SCALING}.factor", "{arch}.rope.scale_linear") if metadata.get(key, float, 0.0)]
    factor = metadata.number(stated[0], 0.001, MOST_CONTEXT) if stated and kind != "none" else 1.0
    original = read_original(metadata, context)
    if not factors and kind != "longrope":
        if kind == "yarn":
            return _yarn(metadata, factor, original)
        return {"rope_type": "linear", "factor": factor} if factor != 1 else {"rope_type": "default"}
    # The core's `longrope` divides each frequency by a number of its own, which is all that Llama 3's scaling does.
    name = FREQUENCIES if FREQUENCIES in factors else _SHORT
    if kind == "yarn" or name not in factors or (name == FREQUENCIES and len(factors) > 1):
        raise ModelError(
            f"{metadata.file} has the RoPE scaling {kind!r} with {', '.join(factors) or 'no factors'}, "
            "which infercore does not support. Convert it again."
        )
    return {
        "rope_type": "longrope",
        "short_factor": [divisor * factor for divisor in factors[name]],
        "long_factor": [divisor * factor for divisor in factors.get(_LONG, ())] or None,
        "attention_factor": metadata.number(f"{_SCALING}.attn_factor", 0.01, 100, 1.0),
        _ORIGINAL: context if name == FREQUENCIES else original,
    }


def _yarn(metadata: Metadata, factor: float, original: int) -> dict[str, Any]:
    if not 1 <= original * factor <= MOST_CONTEXT:
        raise ModelError(
            f"{metadata.file} has YaRN stretch {original:,} positions {factor:g} times, "
            f"and a context is at most {MOST_CONTEXT:,}. Fetch or convert it again."
        )
    # The converter has this one key for two options, of which one replaces YaRN's magnitude and one multiplies it.
    if (unclear := metadata.optional(f"{_SCALING}.yarn_attn_factor", float)) is not None:
        logger.warning("%s has a yarn_attn_factor of %g. As in llama.cpp, it is not applied.", metadata.file, unclear)
    return {
        "rope_type": "yarn",
        "factor": factor,
        _ORIGINAL: original,
        "beta_fast": metadata.number(f"{_SCALING}.yarn_beta_fast", 1e-6, 1e6, 32.0),
        "beta_slow": metadata.number(f"{_SCALING}.yarn_beta_slow", 1e-6, 1e6, 1.0),
        "truncate": metadata.get(f"{_SCALING}.yarn_truncate", bool, True),
    }
