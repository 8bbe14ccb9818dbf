"""How the members of a group divide a model: mixers by heads, MLPs by columns, and the LM head by rows.

A member's slice of a layer is a narrower layer of the same kind. Its mixer and its feed-forward network each give a
part of a sum, which the members add up before any norm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from infercore.contract import Array, ConfigError
from infercore.models.layers import LayerSpec, MlpSpec
from infercore.models.mixers import AttentionSpec, GatedDeltaNetSpec, LatentAttentionSpec
from infercore.models.spec import DecoderSpec

SLICES_VERSION = 1
"""Keys the weights that engines convert from a slice. Raise it when any cut would move."""

_KINDS = {AttentionSpec: "attention", LatentAttentionSpec: "latent attention", GatedDeltaNetSpec: "Gated DeltaNet"}
_USUAL_BLOCK = 64  # inputs that share a scale where an engine quantises


@dataclass(frozen=True)
class LayerSlice:
    """`rows` and `columns` have the indexes that it keeps of each weight that is cut."""

    spec: LayerSpec
    rows: dict[str, Array]
    columns: dict[str, Array]


@dataclass(frozen=True)
class Slicer:
    """One member's cuts. They fall between blocks of `block` weights, where there are enough for every member.

    Unless it `deals_experts` out whole, each expert is cut as an MLP is.
    """

    rank: int
    shares: tuple[int, ...]
    block: int = 1
    deals_experts: bool = True

    def spec(self, whole: DecoderSpec) -> DecoderSpec:
        if fault := fault_in_group(whole, len(self.shares)):
            raise ConfigError(fault)
        layers = tuple(slice_of(layer, self).spec for layer in whole.layers)
        return replace(whole, unlike_layers=layers, head_rows=head_rows(whole.vocab_size, self.shares))

    def heads(self, groups: int, size: int, width: int) -> tuple[range, range]:
        """Return its groups of `size` heads, and which heads of each. A group adds `width` columns to a block.

        A group shares a KV head. Where there are more members than groups, several members have a copy of that.
        """
        if len(self.shares) <= groups:
            return divided(groups, self.shares, self.block // math.gcd(self.block, width))[self.rank], range(size)
        teams = divided(len(self.shares), [1] * groups)
        group, team = next((index, team) for index, team in enumerate(teams) if self.rank in team)
        return range(group, group + 1), divided(size, self.shares[team.start : team.stop])[team.index(self.rank)]

    def columns(self, count: int) -> range:
        return divided(count, self.shares, max(self.block, _USUAL_BLOCK), self.block)[self.rank]


def divided(count: int, shares: Sequence[int], *units: int) -> list[range]:
    """Divide `count` things by `shares`, in the first of `units` that leaves nobody without."""
    unit = next((each for each in units if count // each >= len(shares)), 1)
    cuts, total = [0], sum(shares)
    for index, before in enumerate(accumulate(shares[:-1]), 1):
        nearest = (2 * before * (count // unit) + total) // (2 * total)
        cuts.append(min(max(nearest, cuts[-1] + 1), count // unit - (len(shares) - index)))
    return [range(start, end) for start, end in pairwise([*(cut * unit for cut in cuts), count])]


def head_rows(vocab_size: int, shares: Sequence[int]) -> tuple[range, ...]:
    return tuple(divided(vocab_size, shares, _USUAL_BLOCK))


def max_group_size(spec: DecoderSpec) -> int:
    return 1 if spec.pools else min(map(_heads_of, spec.layers))


def fault_in_group(spec: DecoderSpec, size: int) -> str | None:
    """Say why so many members cannot share each layer, if they cannot."""
    if size <= (most := max_group_size(spec)):
        return None
    if spec.pools:
        return "Pooling cannot be split by tensor parallelism."
    index = [*map(_heads_of, spec.layers)].index(most)
    kind = _KINDS[type(spec.layers[index].mixer)]
    return f"The {kind} of layer {index} has {most} heads, too few for {size} members. Lower --tensor-parallel."


@lru_cache(256)  # most layers are alike
def slice_of(layer: LayerSpec, slicer: Slicer) -> LayerSlice:
    whole = layer.mixer
    mixer: AttentionSpec | LatentAttentionSpec | GatedDeltaNetSpec
    if isinstance(whole, AttentionSpec):
        mixer, rows = _attention(whole, slicer)
    elif isinstance(whole, LatentAttentionSpec):
        mixer, rows = _latent_attention(whole, slicer)
    else:
        mixer, rows = _delta_net(whole, slicer)
    ffn, inner = _ffn(layer.ffn, slicer)
    columns = {"attention_out": rows["gate"]}  # which has a row for each of the mixer's outputs
    for stem, (own, size) in inner.items():
        columns[f"{stem}_out"] = indexes = np.array(own)
        rows[f"{stem}_in"] = _stacked(indexes, size, 1 + ffn.gated)
    return LayerSlice(replace(layer, mixer=mixer, ffn=ffn), rows, columns)


def _attention(spec: AttentionSpec, slicer: Slicer) -> tuple[AttentionSpec, dict[str, Array]]:
    size = spec.heads // spec.kv_heads
    groups, within = slicer.heads(spec.kv_heads, size, size * spec.head_dim)
    heads = [group * size + head for group in groups for head in within]
    qkv = queries = _spread(heads, spec.head_dim)
    if spec.kv_source is None:
        qkv = np.concatenate([queries, spec.query_size + _stacked(_spread(groups, spec.head_dim), spec.kv_size, 2)])
    rows = {"qkv": qkv, "gate": queries, "sinks": np.array(heads)}
    return replace(spec, heads=len(heads), kv_heads=len(groups)), rows


def _latent_attention(spec: LatentAttentionSpec, slicer: Slicer) -> tuple[LatentAttentionSpec, dict[str, Array]]:
    """Every member computes and caches the one key."""
    heads, _ = slicer.heads(spec.heads, 1, spec.value_dim)
    queries, outputs = _spread(heads, spec.rope_dim + spec.nope_dim), _spread(heads, spec.value_dim)
    rows = {"query_up": queries, "key_up": _spread(heads, spec.kv_rank), "value_up": outputs, "gate": outputs}
    if not spec.query_rank:
        rows["qkv"] = np.concatenate([queries, np.arange(spec.query_size, spec.qkv_size)])
    return replace(spec, heads=len(heads)), rows


def _delta_net(spec: GatedDeltaNetSpec, slicer: Slicer) -> tuple[GatedDeltaNetSpec, dict[str, Array]]:
    size, keys = spec.value_heads // spec.key_heads, spec.key_heads * spec.key_dim
    groups, within = slicer.heads(spec.key_heads, size, spec.value_dim * (1 if spec.is_tiled else size))
    steps = (1, spec.key_heads) if spec.is_tiled else (size, 1)
    heads = np.sort([group * steps[0] + head * steps[1] for group in groups for head in within])
    outputs = _spread(heads.tolist(), spec.value_dim)
    qkv = np.concatenate([_stacked(_spread(groups, spec.key_dim), keys, 2), 2 * keys + outputs])
    rows = {"qkv": qkv, "conv": qkv, "gate": outputs, "rates": _stacked(heads, spec.value_heads, 2)}
    rows |= {"decay_log": heads, "decay_bias": heads}
    return replace(spec, key_heads=len(groups), value_heads=len(heads)), rows


def _ffn(spec: MlpSpec, slicer: Slicer) -> tuple[MlpSpec, dict[str, tuple[range, int]]]:
    """Also return, for each MLP that is cut, its own inner columns and the number of all."""
    inner, experts = {}, spec.experts
    if experts and experts.shared_size:
        inner["shared"] = slicer.columns(experts.shared_size), experts.shared_size
        experts = replace(experts, shared_size=len(inner["shared"][0]))
    if experts and slicer.deals_experts and experts.count >= len(slicer.shares):
        return replace(spec, experts=replace(experts, dealt=divided(experts.count, slicer.shares)[slicer.rank])), inner
    inner["mlp"] = slicer.columns(spec.size), spec.size
    return replace(spec, size=len(inner["mlp"][0]), experts=experts), inner


def _heads_of(layer: LayerSpec) -> int:
    return layer.mixer.value_heads if isinstance(layer.mixer, GatedDeltaNetSpec) else layer.mixer.heads


def _spread(heads: Sequence[int], width: int) -> Array:
    """Return the rows of these heads."""
    return np.ravel(np.add.outer(np.array(heads) * width, np.arange(width)))


def _stacked(rows: Array, height: int, count: int) -> Array:
    """Return these rows of each of `count` matrices that lie one above another."""
    return np.add.outer(np.arange(count) * height, rows).ravel()
