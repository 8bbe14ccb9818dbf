"""Gated DeltaNet, for c/delta_net.c."""

from collections.abc import Mapping
from ctypes import Structure, c_int32, c_int64
from dataclasses import asdict
from typing import Any

from infercore.models import GatedDeltaNetSpec
from infercore_native.cache import CacheKind, CacheNeed
from infercore_native.layers.mixer import Mixer, Settings
from infercore_native.memory import CACHE_LINE
from infercore_native.rope import RopeTables
from infercore_native.structures import Matrix, Norm, fields, filled, rounded_up

_PADDING = 32  # of a head's sizes


class _Weights(Structure):
    _fields_ = (
        *fields(Norm, "conv decay_log decay_bias state_norm"),
        *fields(Matrix, "qkv gate rates"),
        ("cache_offset", c_int64),
        *fields(c_int32, "key_heads value_heads key_dim value_dim conv_size is_tiled"),
    )


class GatedDeltaNet(Mixer):
    kernel = "mix_by_delta_net"

    def __init__(self, spec: GatedDeltaNetSpec, settings: Settings) -> None:
        self._spec = spec
        keys = spec.key_heads * rounded_up(spec.key_dim, _PADDING)
        values = spec.value_heads * rounded_up(spec.value_dim, _PADDING)
        self.scratch = 2 * keys + values + spec.qkv_size + spec.output_size + 2 * spec.value_heads
        floats = values * spec.key_dim + (spec.conv_size - 1) * spec.qkv_size
        self.cache = CacheNeed(CacheKind.STATE, rounded_up(4 * floats, CACHE_LINE))

    def described(self, weights: Mapping[str, Any], cache_offset: int, rope: RopeTables) -> Structure:
        return filled(_Weights, weights, cache_offset=cache_offset, **asdict(self._spec))
