"""Attention, for c/attention_mixer.c."""

from collections.abc import Mapping
from ctypes import POINTER, Structure, c_float, c_int32, c_int64
from typing import Any

from infercore.models import AttentionSpec
from infercore_native.cache import CacheKind, CacheNeed
from infercore_native.layers.mixer import Mixer, Settings
from infercore_native.memory import SYSTEM_PAGE
from infercore_native.rope import RopeTables
from infercore_native.structures import PAGE, Matrix, Norm, Rope, fields, filled, rounded_up

VALUE_MULTIPLE = 64  # a head's cached values are padded to a multiple of it


class _Spec(Structure):
    _fields_ = (
        ("rope", POINTER(Rope)),
        ("cache_offset", c_int64),
        *fields(c_int32, "page_table heads kv_heads head_dim window is_half"),
        ("scale", c_float),
    )


class _Weights(Structure):
    _fields_ = (*fields(Norm, "query_norm key_norm"), *fields(Matrix, "qkv gate"), ("spec", _Spec))


class Attention(Mixer):
    kernel = "mix_by_attention"

    def __init__(self, spec: AttentionSpec, settings: Settings) -> None:
        self._spec, self._is_half = spec, settings.kv_size == 2
        self.scratch = spec.qkv_size
        page = PAGE * spec.kv_heads * (spec.head_dim + rounded_up(spec.head_dim, VALUE_MULTIPLE)) * settings.kv_size
        window = settings.config.kept_window(spec)
        self.cache = CacheNeed(
            CacheKind.WINDOW if window else CacheKind.FULL, rounded_up(page, SYSTEM_PAGE), window or 0
        )

    def described(self, weights: Mapping[str, Any], cache_offset: int, rope: RopeTables) -> Structure:
        spec = self._spec
        sizes = spec.heads, spec.kv_heads, spec.head_dim, min(spec.window or 0, 2**30)
        own = _Spec(rope.of(spec.rotary), cache_offset, self.cache.kind, *sizes, self._is_half, spec.scale)
        return filled(_Weights, weights, spec=own)
