"""Causal attention over whole caches, in one launch. `kernels.attention` says how the work is divided."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore.models import AttentionSpec
from infercore_torch.kernels import PAGE_SIZE, Layout
from infercore_torch.kernels.tuning import SMALLEST_DOT, Chip, attention_tiles

_MOST_SPLITS = 32


def attend(chip: Chip, qkv: Tensor, cache: Tensor, layout: Layout, spec: AttentionSpec) -> Tensor:
    (tiles,), count, group = layout.tiles, len(qkv), spec.heads // spec.kv_heads
    dim_block = max(triton.next_power_of_2(spec.head_dim), SMALLEST_DOT)
    splits = min(max(2 * chip.processors // (len(tiles.spans) * spec.kv_heads), 1), _MOST_SPLITS)
    result = qkv.new_empty(count, spec.query_size)
    parts = totals = None
    if splits > 1:
        parts = qkv.new_empty((count * spec.heads, splits, spec.head_dim), dtype=torch.float32)
        totals = qkv.new_empty((count * spec.heads, splits, 2), dtype=torch.float32)
    lanes = max(triton.next_power_of_2(tiles.size * group), SMALLEST_DOT)
    _attend[len(tiles.spans), spec.kv_heads, splits](
        qkv,
        cache,
        layout.places,
        tiles.spans,
        layout.table,
        result if parts is None else parts,
        totals,
        table_width=layout.table.shape[1],
        scale=spec.scale,
        kv_heads=spec.kv_heads,
        group=group,
        head_dim=spec.head_dim,
        page_size=PAGE_SIZE,
        lane_block=lanes,
        dim_block=dim_block,
        **attention_tiles(min(lanes, 64), dim_block * qkv.itemsize, qkv.itemsize)._asdict(),
    )
    if parts is not None:
        _merge[(len(parts),)](parts, totals, result, splits, spec.head_dim, _MOST_SPLITS, dim_block)
    return result


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    result: tl.tensor,
    totals: tl.tensor,
    table_width: tl.int32,
    scale: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    page_size: tl.constexpr,
    lane_block: tl.constexpr,
    key_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, count = tl.load(tiles + 2 * tile).to(tl.int64), tl.load(tiles + 2 * tile + 1)
    lanes, dims = tl.arange(0, lane_block), tl.arange(0, dim_block)[None, :]
    tokens, heads, is_live = first + lanes // group, kv_head * group + lanes % group, lanes < count * group
    inside = is_live[:, None] & (dims < head_dim)
    positions = tl.load(places + tokens * 3 + 1, is_live, 0)
    pages = table + tl.load(places + first * 3 + 2).to(tl.int64) * table_width
    queries = tl.load(qkv + (tokens * kv_heads * (group + 2) + heads)[:, None] * head_dim + dims, inside, 0.0)

    length = tl.max(positions) + 1
    span = tl.cdiv(tl.cdiv(length, key_block), splits) * key_block
    end = tl.minimum((split + 1) * span, length)
    best = tl.full((lane_block,), -1e30, tl.float32)  # finite, since a split may hold no key that a lane can see
    total = tl.zeros((lane_block,), tl.float32)
    mixed = tl.zeros((lane_block, dim_block), tl.float32)
    for start in range(split * span, end, key_block):
        seen = start + tl.arange(0, key_block)
        page = tl.load(pages + seen // page_size, seen < end, 0).to(tl.int64)
        cached = cache + ((page * 2 * kv_heads + kv_head) * page_size + seen % page_size)[:, None] * head_dim + dims
        is_written = (seen < end)[:, None] & (dims < head_dim)
        keys = tl.load(cached, is_written, 0.0)
        values = tl.load(cached + kv_heads * page_size * head_dim, is_written, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= positions[:, None], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        best = new_best

    own = (tokens * kv_heads * group + heads) * splits + split
    if totals is None:
        mixed /= total[:, None]
    else:
        tl.store(totals + own * 2, best, is_live)
        tl.store(totals + own * 2 + 1, total, is_live)
    tl.store(result + own[:, None] * head_dim + dims, mixed.to(result.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    totals: tl.tensor,
    result: tl.tensor,
    splits: tl.int32,
    head_dim: tl.constexpr,
    split_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, dim_block)
    own, is_live = head * splits + tl.arange(0, split_block), tl.arange(0, split_block) < splits
    best = tl.load(totals + own * 2, is_live, -1e30)
    total = tl.load(totals + own * 2 + 1, is_live, 0.0)
    mixed = tl.load(parts + own[:, None] * head_dim + dims[None, :], is_live[:, None] & (dims < head_dim)[None, :], 0.0)
    weights = tl.exp(best - tl.max(best))
    merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(total * weights)
    tl.store(result + head * head_dim + dims, merged.to(result.dtype.element_ty), dims < head_dim)
