"""Latent attention, for c/latent_mixer.c."""

from collections.abc import Mapping
from ctypes import Structure, c_float, c_int32
from typing import Any

from infercore.models import LatentAttentionSpec
from infercore_native import structures
from infercore_native.cache import CacheKind, CacheNeed
from infercore_native.layers.mixer import Mixer, Settings
from infercore_native.rope import RopeTables
from infercore_native.structures import ROOM_MULTIPLE, Matrix, Norm, fields, filled, rounded_up


class _Weights(Structure):
    _fields_ = (
        *fields(Norm, "query_norm key_norm"),
        *fields(Matrix, "qkv query_up key_up value_up"),
        ("spec", structures.Attention),
        *fields(c_int32, "query_rank nope_dim value_dim"),
        ("epsilon", c_float),
    )


class LatentAttention(Mixer):
    kernel = "mix_by_latent_attention"

    def __init__(self, spec: LatentAttentionSpec, settings: Settings) -> None:
        self._spec, self._item = spec, settings.kv_size
        projections = spec.qkv_size + spec.query_size * bool(spec.query_rank)
        self.scratch = projections + (spec.heads + 1) * spec.key_size + spec.heads * spec.kv_rank
        of_a_head = rounded_up(max(spec.nope_dim, spec.kv_rank), ROOM_MULTIPLE)
        self.matmul_inputs = max(spec.query_rank, spec.heads * of_a_head)
        self.cache = CacheNeed(CacheKind.FULL, settings.page_bytes(spec.key_size))

    def described(self, weights: Mapping[str, Any], cache_offset: int, rope: RopeTables) -> Structure:
        spec = self._spec
        own = structures.Attention(
            rope=rope.of(spec.rotary),
            cache_offset=cache_offset,
            page_table=self.cache.kind,
            heads=spec.heads,
            kv_heads=1,
            head_dim=spec.key_size,
            value_dim=spec.kv_rank,
            item=self._item,
            is_latent=True,
            scale=spec.scale,
        )
        sizes = {"query_rank": spec.query_rank, "nope_dim": spec.nope_dim, "value_dim": spec.value_dim}
        return filled(_Weights, weights, spec=own, epsilon=spec.epsilon, **sizes)
