"""Causal attention over the paged cache, for prompt chunks and decoding rows alike.

A program takes one tile of positions and one key head, with all the query heads that share it, so each key is read
once a tile. When that makes too few programs to fill the GPU, the context is split too, and a second kernel merges.
The widest heads are dealt to several programs, since one could not hold the sums of them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore.models import AttentionSpec
from infercore_torch.kernels import PAGE_SIZE, Layout, Tiles, tuning
from infercore_torch.kernels.overlap import await_inputs
from infercore_torch.kernels.tuning import Chip
from infercore_torch.mixers import kv_parts

_MOST_SPLITS = 32
_LOG2_E = tl.constexpr(1.4426950408889634)


def tile_sizes(chip: Chip, spec: AttentionSpec, cache: Tensor) -> tuple[int, int]:
    lanes, group = _lanes_and_group(chip, spec, cache)
    return max(tuning.SMALLEST_DOT // group, 1), max(lanes // group, 1)


def attend(chip: Chip, qkv: Tensor, cache: Tensor, layout: Layout, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    result = qkv.new_empty(len(qkv), spec.output_size)
    for tiles in layout.tiles:
        _launch(chip, qkv, cache, layout, tiles, spec, sinks, result)
    return result


def _launch(
    chip: Chip,
    qkv: Tensor,
    cache: Tensor,
    layout: Layout,
    tiles: Tiles,
    spec: AttentionSpec,
    sinks: Tensor | None,
    result: Tensor,
) -> None:
    count, group, dim_block = len(tiles.spans), _lanes_and_group(chip, spec, cache)[1], _dim_block(spec)
    options, groups, value_dim = chip.launch_options, spec.heads // group, spec.output_size // spec.heads
    lanes = max(triton.next_power_of_2(tiles.size * group), tuning.SMALLEST_DOT)
    # The split depends on no length, so a captured graph serves every context.
    splits = min(max(2 * chip.processors // (count * groups), 1), _MOST_SPLITS)
    parts = totals = None
    if splits > 1:
        parts = qkv.new_empty((count * tiles.size * spec.heads, splits, value_dim), dtype=torch.float32)
        totals = parts.new_empty((len(parts), splits, 2))
    _attend[groups, count, splits](
        qkv,
        cache,
        layout.places,
        tiles.spans,
        layout.table,
        result if parts is None else parts,
        totals,
        sinks,
        table_width=layout.table.shape[1],
        scale=spec.scale * _LOG2_E.value,
        window=spec.window or 0,
        kv_heads=spec.kv_heads,
        groups=groups,
        group=group,
        qkv_heads=spec.heads + kv_parts(spec) * spec.kv_heads,
        head_dim=value_dim,
        lead=spec.head_dim - value_dim,
        lead_block=max(triton.next_power_of_2(spec.head_dim - value_dim), tuning.SMALLEST_DOT),
        page_size=PAGE_SIZE,
        tile_size=tiles.size,
        lane_block=lanes,
        dim_block=dim_block,
        **tuning.attention_tiles(lanes, dim_block * qkv.itemsize, qkv.itemsize)._asdict(),
        **options,
    )
    if parts is not None:
        _merge[spec.heads, count, tiles.size](
            parts, totals, tiles.spans, result, splits, value_dim, _MOST_SPLITS, dim_block, **options
        )


def _lanes_and_group(chip: Chip, spec: AttentionSpec, cache: Tensor) -> tuple[int, int]:
    """Return how many queries one program takes of a prompt, and from how many heads."""
    lanes = tuning.prompt_lanes(chip, _dim_block(spec) * cache.itemsize, cache.itemsize)
    sharing = spec.heads // spec.kv_heads
    if _dim_block(spec) <= tuning.WIDE_HEAD:
        return lanes, sharing
    return lanes, max(group for group in range(1, lanes + 1) if sharing % group == 0)


def _dim_block(spec: AttentionSpec) -> int:
    block: int = max(triton.next_power_of_2(spec.output_size // spec.heads), tuning.SMALLEST_DOT)
    return block


@triton.jit(do_not_specialize=["table_width"])
def _attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    tiles: tl.tensor,
    table: tl.tensor,
    result: tl.tensor,
    totals: tl.tensor,
    sinks: tl.tensor,
    table_width: tl.int32,
    scale: tl.constexpr,
    window: tl.constexpr,
    kv_heads: tl.constexpr,
    groups: tl.constexpr,
    group: tl.constexpr,
    qkv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    lead: tl.constexpr,
    lead_block: tl.constexpr,
    page_size: tl.constexpr,
    tile_size: tl.constexpr,
    lane_block: tl.constexpr,
    dim_block: tl.constexpr,
    key_block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """With a `lead`, only keys are cached: so many numbers, and then the `head_dim` that are also the value."""
    own_group, tile, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    kv_head = own_group // (groups // kv_heads)
    key_dim: tl.constexpr = lead + head_dim
    page_heads: tl.constexpr = kv_heads if lead > 0 else 2 * kv_heads
    first, count = tl.load(tiles + 2 * tile).to(tl.int64), tl.load(tiles + 2 * tile + 1)
    earliest, slot = tl.load(places + first * 3 + 1), tl.load(places + first * 3 + 2).to(tl.int64)
    lanes, dims = tl.arange(0, lane_block), tl.arange(0, dim_block)[None, :]
    heads, is_live = own_group * group + lanes % group, lanes < count * group
    positions = earliest + tl.where(is_live, lanes // group, 0)  # so that every lane sees some key
    skipped = tl.maximum(earliest + 1 - window, 0) // key_block * key_block if window > 0 else 0
    span = tl.cdiv(tl.cdiv(earliest + count - skipped, key_block), splits) * key_block
    begin = skipped + split * span
    end = tl.minimum(begin + span, earliest + count)
    await_inputs(overlaps)
    if count == 0:
        return
    inside, tokens = is_live[:, None] & (dims < head_dim), first + lanes // group
    own_queries = qkv + (tokens * qkv_heads + heads)[:, None] * key_dim
    queries = tl.load(own_queries + lead + dims, inside, 0.0)
    if lead > 0:
        lead_dims = tl.arange(0, lead_block)[None, :]
        lead_queries = tl.load(own_queries + lead_dims, is_live[:, None] & (lead_dims < lead), 0.0)
    best = tl.full((lane_block,), -1e30, tl.float32)  # finite, since a split may hold no key that a lane can see
    total = tl.zeros((lane_block,), tl.float32)
    if sinks is not None:  # the first split counts it
        best = tl.where(split == 0, tl.maximum(tl.load(sinks + heads) * _LOG2_E, best), best)
        total += (split == 0).to(tl.float32)
    mixed = tl.zeros((lane_block, dim_block), tl.float32)
    # A prompt's tile first takes the keys that all its lanes see, which need no mask.
    has_clear_keys: tl.constexpr = window == 0 and lane_block >= 64
    clear = tl.maximum(tl.minimum(end, earliest + 1) // key_block * key_block, begin) if has_clear_keys else begin
    for is_masked in tl.static_range(0 if has_clear_keys else 1, 2):
        for start in range(clear if is_masked else begin, end if is_masked else clear, key_block):
            seen = start + tl.arange(0, key_block)
            page = tl.load(table + slot * table_width + seen // page_size, seen < end, 0).to(tl.int64)
            own_keys = cache + ((page * page_heads + kv_head) * page_size + seen % page_size)[:, None] * key_dim
            cached = own_keys + lead + dims
            is_written = dims < head_dim
            if is_masked:
                is_written &= (seen < end)[:, None]
            if window > 0:  # the pages behind it may have been freed
                is_written &= (seen > earliest - window)[:, None]
            keys = tl.load(cached, is_written, 0.0)
            values = keys if lead > 0 else tl.load(cached + kv_heads * page_size * head_dim, is_written, 0.0)
            scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
            if lead > 0:
                lead_keys = tl.load(own_keys + lead_dims, (seen < end)[:, None] & (lead_dims < lead), 0.0)
                scores = tl.dot(lead_queries, tl.trans(lead_keys), scores, input_precision="ieee")
            if is_masked:
                scores = tl.where(seen[None, :] <= positions[:, None], scores, float("-inf"))
            if window > 0:
                scores = tl.where(seen[None, :] > positions[:, None] - window, scores, float("-inf"))
            new_best = tl.maximum(best, tl.max(scores, 1) * scale)
            weights, fade = tl.exp2(scores * scale - new_best[:, None]), tl.exp2(best - new_best)
            total = total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
            best = new_best

    if totals is None:
        own, mixed = tokens * groups * group + heads, mixed / total[:, None]
    else:
        own = ((tile * tile_size + lanes // group) * groups * group + heads) * splits + split
        tl.store(totals + own * 2, best, is_live)
        tl.store(totals + own * 2 + 1, total, is_live)
    tl.store(result + own[:, None] * head_dim + dims, mixed.to(result.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts: tl.tensor,
    totals: tl.tensor,
    tiles: tl.tensor,
    result: tl.tensor,
    splits: tl.int32,
    head_dim: tl.constexpr,
    split_block: tl.constexpr,
    dim_block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    head, tile, index, heads = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(0)
    first, count = tl.load(tiles + 2 * tile).to(tl.int64), tl.load(tiles + 2 * tile + 1)
    await_inputs(overlaps)
    if index >= count:
        return
    lanes, dims = tl.arange(0, split_block), tl.arange(0, dim_block)
    own, is_live = ((tile * tl.num_programs(2) + index) * heads + head) * splits + lanes, lanes < splits
    best = tl.load(totals + own * 2, is_live, -1e30)
    total = tl.load(totals + own * 2 + 1, is_live, 0.0)
    mixed = tl.load(parts + own[:, None] * head_dim + dims[None, :], is_live[:, None] & (dims < head_dim)[None, :], 0.0)
    weights = tl.exp2(best - tl.max(best))
    merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(total * weights)
    own_result = result + ((first + index) * heads + head) * head_dim
    tl.store(own_result + dims, merged.to(result.dtype.element_ty), dims < head_dim)
