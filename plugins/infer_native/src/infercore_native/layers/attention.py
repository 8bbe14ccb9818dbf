"""Attention, for c/attention_mixer.c."""

from collections.abc import Mapping
from ctypes import Structure, c_int32
from typing import Any

from infercore.models import AttentionSpec
from infercore_native import structures
from infercore_native.cache import CacheKind, CacheNeed
from infercore_native.layers.mixer import Mixer, Settings
from infercore_native.rope import RopeTables
from infercore_native.structures import Matrix, Norm, fields, filled, rounded_up

VALUE_MULTIPLE = 64  # a head's cached values are padded to a multiple of it
_FURTHEST = 2**30  # beyond any position, and within a C int


class _Weights(Structure):
    _fields_ = (
        *fields(Norm, "query_norm key_norm"),
        *fields(Matrix, "qkv gate"),
        ("spec", structures.Attention),
        ("value_norm", c_int32),
    )


class Attention(Mixer):
    kernel = "mix_by_attention"

    def __init__(self, spec: AttentionSpec, settings: Settings) -> None:
        self._spec, self._item = spec, settings.kv_size
        self.scratch, self.kv_source = spec.qkv_size, spec.kv_source
        numbers = spec.head_dim + rounded_up(spec.head_dim, VALUE_MULTIPLE)
        size = spec.kv_heads * settings.page_bytes(numbers) if spec.kv_source is None else 0
        window = settings.config.kept_window(spec)
        self.cache = CacheNeed(CacheKind.WINDOW if window else CacheKind.FULL, size, window or 0, spec.is_bidirectional)

    def described(self, weights: Mapping[str, Any], cache_offset: int, rope: RopeTables) -> Structure:
        spec = self._spec
        own = structures.Attention(
            rope=rope.of(spec.rotary),
            sinks=weights.get("sinks", Norm()).gain,
            cache_offset=cache_offset,
            page_table=self.cache.kind,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            value_dim=spec.head_dim,
            window=min(spec.window or 0, _FURTHEST),
            item=self._item,
            is_shared=spec.kv_source is not None,
            is_bidirectional=spec.is_bidirectional,
            scale=spec.scale,
        )
        if scaling := spec.query_scaling:
            own.scaling_period, own.scaling_beta = min(scaling.period, _FURTHEST), scaling.beta
        return filled(_Weights, weights, spec=own, value_norm=spec.value_norm)
