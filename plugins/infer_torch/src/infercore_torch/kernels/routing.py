"""MoE's routing, and the sorting of a batch's positions by expert. The host sees neither."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.kernels import reference
from infercore_torch.kernels.overlap import await_inputs
from infercore_torch.kernels.tuning import Chip, expert_rows
from infercore_torch.matmul import Routing, RoutingRule

_BLOCK = 1024


def route(chip: Chip, logits: Tensor, rule: RoutingRule) -> Routing:
    """The kernel takes the best of a softmax. Any other rule is left to torch's operators."""
    spec = rule.spec
    count, pairs, options = len(logits), len(logits) * spec.chosen, chip.launch_options
    blocks = triton.next_power_of_2(spec.count), triton.next_power_of_2(spec.chosen)
    if (spec.scoring, spec.groups, spec.scale) == ("softmax", 1, 1) and rule.choice_bias is rule.scales is None:
        shares, chosen = (logits.new_empty((count, spec.chosen), dtype=dtype) for dtype in (torch.float32, torch.int32))
        sizes = spec.count, spec.chosen, spec.renormalise, *blocks
        _route[(count,)](logits, shares, chosen, *sizes, num_warps=1, **options)
    else:
        routing = reference.route(logits, rule)
        shares, chosen = routing.shares, routing.chosen
    if count == 1:
        return Routing(shares, chosen)
    row_block = expert_rows(pairs / spec.count)
    tiles = min(spec.count + pairs // row_block, pairs)  # each expert may end inside one
    experts, members = chosen.new_empty(tiles), chosen.new_empty(tiles, row_block)
    _sort[(spec.count,)](chosen, experts, members, pairs, tiles, row_block, max(blocks[0], 32), _BLOCK, **options)
    return Routing(shares, chosen, (experts, members))


def combine(chip: Chip, results: Tensor, routing: Routing) -> Tensor:
    (count, top), width = routing.shares.shape, results.shape[1]
    mixed = routing.shares.new_empty(count, width)
    _combine[count, triton.cdiv(width, _BLOCK)](
        results, routing.shares, mixed, top, width, _BLOCK, **chip.launch_options
    )
    return mixed


@triton.jit
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    mixed: tl.tensor,
    top: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    await_inputs(overlaps)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for rank in tl.static_range(top):
        pair = token * top + rank
        total += tl.load(results + pair * width + columns, columns < width, 0.0).to(tl.float32) * tl.load(shares + pair)
    tl.store(mixed + token * width + columns, total, columns < width)


@triton.jit
def _route(
    logits: tl.tensor,
    shares: tl.tensor,
    chosen: tl.tensor,
    count: tl.constexpr,
    top: tl.constexpr,
    renormalise: tl.constexpr,
    block: tl.constexpr,
    top_block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    await_inputs(overlaps)
    token, experts, ranks = tl.program_id(0), tl.arange(0, block), tl.arange(0, top_block)
    values = tl.load(logits + token * count + experts, experts < count, float("-inf"))
    weights = tl.exp(values - tl.max(values))
    total = tl.sum(weights)
    left = tl.where(experts < count, tl.where(weights == weights, weights, 0.0), -1.0)  # a NaN must still choose
    own_shares, own_experts = tl.zeros((top_block,), tl.float32), tl.zeros((top_block,), tl.int32)
    for rank in tl.static_range(top):
        weight = tl.max(left)
        expert = tl.min(tl.where(left == weight, experts, block))
        own_shares = tl.where(ranks == rank, weight / total, own_shares)
        own_experts = tl.where(ranks == rank, expert, own_experts)
        left = tl.where(experts == expert, -1.0, left)
    if renormalise:
        own_shares /= tl.sum(own_shares)
    tl.store(shares + token * top + ranks, own_shares, ranks < top)
    tl.store(chosen + token * top + ranks, own_experts, ranks < top)


@triton.jit(do_not_specialize=["pairs", "tiles"])
def _sort(
    chosen: tl.tensor,
    experts: tl.tensor,
    members: tl.tensor,
    pairs: tl.int32,
    tiles: tl.int32,
    row_block: tl.constexpr,
    bins: tl.constexpr,
    block: tl.constexpr,
    overlaps: tl.constexpr,
) -> None:
    """A program fills one expert's tiles. It counts the pairs of all, to know where those begin."""
    await_inputs(overlaps)
    expert, lanes, every = tl.program_id(0), tl.arange(0, block), tl.arange(0, bins)
    counts = tl.zeros((bins,), tl.int32)
    for start in range(0, pairs, block):
        is_pair = start + lanes < pairs
        counts += tl.histogram(tl.load(chosen + start + lanes, is_pair, 0), bins, is_pair)
    needs = tl.cdiv(counts, row_block)
    first, end = tl.sum(tl.where(every < expert, needs, 0)), tl.sum(tl.where(every <= expert, needs, 0))
    place = first * row_block
    for start in range(0, pairs, block):
        is_own = tl.load(chosen + start + lanes, start + lanes < pairs, -1) == expert
        tl.store(members + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + lanes, is_own)
        place += tl.sum(is_own.to(tl.int32))
    tl.store(members + place + lanes, pairs, place + lanes < end * row_block)
    last = tl.where(expert == tl.num_programs(0) - 1, tiles, end)  # one marks the tiles that are left over
    for start in range(first, last, block):
        tl.store(experts + start + lanes, tl.where(start + lanes < end, expert, -1), start + lanes < last)
