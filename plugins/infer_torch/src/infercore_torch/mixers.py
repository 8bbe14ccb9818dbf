"""A shard's layers, grouped by what their caches hold."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from infercore import EngineConfig, Shard
from infercore.models import AttentionSpec, DecoderSpec, GatedDeltaNetSpec, LatentAttentionSpec, LayerSpec, Rotary


@dataclass(frozen=True, kw_only=True)
class AbsorbedSpec(AttentionSpec):
    """Latent attention between `key_up` and `value_up`: one key head, whose last `value_dim` numbers are the value."""

    value_dim: int

    @property
    def qkv_size(self) -> int:
        return self.query_size + self.kv_size

    @property
    def output_size(self) -> int:
        return self.heads * self.value_dim


def cached_mixer(layer: LayerSpec) -> AttentionSpec | GatedDeltaNetSpec:
    """Return a layer's mixer as the caches and the kernels see it."""
    if not isinstance(own := layer.mixer, LatentAttentionSpec):
        return own
    return AbsorbedSpec(
        heads=own.heads, kv_heads=1, head_dim=own.key_size, value_dim=own.kv_rank, scale=own.scale, rotary=own.rotary
    )


def kv_parts(spec: AttentionSpec) -> int:
    """Count what a layer caches for each key head: a key and a value, a key alone, or nothing with a `kv_source`."""
    return (spec.qkv_size - spec.query_size) // spec.kv_size


@dataclass(frozen=True, eq=False)
class AttentionGroup:
    """The `layers` that have one `spec`.

    Attributes:
        rotary: The RoPE table, float32 `[context, 2, rotated dimensions / 2]`: the cosines, and then the sines.
        kept: How many of a sequence's last positions are kept after a row. None is all.
        query_scales: float32 `[context, 1]`, unless all are 1.
    """

    spec: AttentionSpec
    layers: tuple[int, ...]
    rotary: Tensor | None
    kept: int | None
    query_scales: Tensor | None = None

    def scale_queries(self, qkv: Tensor, positions: Tensor) -> None:
        if self.query_scales is not None:
            qkv[:, : self.spec.query_size].mul_(self.query_scales.index_select(0, positions))


@dataclass(frozen=True)
class Mixers:
    """`readers` have no cache. They read that of their `kv_source`, which is in a group of `attention`."""

    attention: tuple[AttentionGroup, ...]
    readers: tuple[AttentionGroup, ...]
    recurrent: dict[int, GatedDeltaNetSpec]

    @classmethod
    def of(cls, spec: DecoderSpec, shard: Shard, config: EngineConfig, device: torch.device) -> "Mixers":
        mixers, context = {index: cached_mixer(spec.layers[index]) for index in shard.layers}, config.max_context

        @cache
        def table(rotary: Rotary) -> Tensor:
            return torch.from_numpy(np.stack(rotary.tables(context), 1)).to(device)

        def group(own: AttentionSpec) -> AttentionGroup:
            layers, scales = tuple(index for index, mixer in mixers.items() if mixer == own), None
            if own.query_scaling and own.query_scaling.period < context:
                scales = torch.from_numpy(own.query_scaling.table(context)).to(device)[:, None]
            rotary = None if own.rotary is None else table(own.rotary)
            return AttentionGroup(own, layers, rotary, config.kept_window(own), scales)

        groups = [group(each) for each in dict.fromkeys(mixers.values()) if isinstance(each, AttentionSpec)]
        return cls(
            tuple(each for each in groups if each.spec.kv_source is None),
            tuple(each for each in groups if each.spec.kv_source is not None),
            {index: each for index, each in mixers.items() if isinstance(each, GatedDeltaNetSpec)},
        )

    def readers_of(self, group: AttentionGroup) -> list[AttentionGroup]:
        return [each for each in self.readers if each.spec.kv_source in group.layers]
