"""The core's sampler as one kernel, with a program for each token that is drawn. It sorts nothing.

Top-k's floor is searched for, from a bound that is seldom wrong. Top-p's is never found: the Gumbel-max winner is taken
if the likelier tokens hold too little to exclude it, and otherwise the draw is repeated among those, with the same
noise. `infercore_torch.controls` has the layout of the input.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.controls import HEADER_WORDS
from infercore_torch.kernels.noise import gumbel_noise, noise_key

_BLOCK, _WARPS = 4096, 16
_SPARSE_BLOCK = tl.constexpr(1024)
_NEVER = tl.constexpr(float("-inf"))


def sample(logits: Tensor, controls: Tensor, count: int) -> Tensor:
    width = logits.shape[1]
    block = min(triton.next_power_of_2(width), _BLOCK)
    scratch = logits.new_empty((count, width + -width % block), dtype=torch.float32)
    result = controls.new_empty(count, 2)
    warps = max(block * _WARPS // _BLOCK, 1)
    _sample[(count,)](logits, controls, scratch, result, width, scratch.shape[1], HEADER_WORDS, block, num_warps=warps)
    return result


@triton.jit
def _sample(
    logits: tl.tensor,
    controls: tl.tensor,
    scratch: tl.tensor,
    result: tl.tensor,
    width: tl.constexpr,
    padded: tl.constexpr,
    header_words: tl.constexpr,
    block: tl.constexpr,
) -> None:
    draw = tl.program_id(0).to(tl.int64)
    header, own = controls + draw * header_words, scratch + draw * padded
    size, temperature, steering = tl.load(header + 1), _float(header + 2), tl.load(header + 10)
    if size == 0:
        return
    raw = logits + tl.load(header).to(tl.int64) * width
    maxima, best, token = _scan(raw, own, (temperature > 0) | (steering > 0), size, controls, 0, width, block)
    if (steering > 0) & _is_finite(best):
        mask, mask_words = _steer(raw, own, controls + steering, size)
        maxima, best, token = _scan(own, own, temperature > 0, size, mask, mask_words, padded, block)
    if (temperature > 0) & _is_finite(best):
        tl.debug_barrier()
        floor, top_k = _NEVER, tl.load(header + 3)
        if top_k > 0:
            floor = tl.div_rn(_kth_greatest(own, maxima, best, top_k, padded, block) - best, temperature)
        token = _draw(own, header, best, temperature, floor, padded, block)
    tl.store(result + 2 * draw, tl.where(_is_finite(best), token, 0))
    tl.store(result + 2 * draw + 1, best.to(tl.int32, bitcast=True))


@triton.jit
def _scan(
    source: tl.tensor,
    target: tl.tensor,
    is_kept: tl.tensor,
    size: tl.tensor,
    mask: tl.tensor,
    mask_words: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Mask the logits, and perhaps copy them. Return each lane's greatest, the greatest of all or NaN, and its id."""
    maxima, winners = tl.full((block,), _NEVER, tl.float32), tl.zeros((block,), tl.int32)
    for start in tl.range(0, width, block, num_stages=3):
        ids = start + tl.arange(0, block)
        values = tl.where(ids < size, tl.load(source + ids, ids < width, 0.0).to(tl.float32), _NEVER)
        if mask_words > 0:
            words = tl.load(mask + (ids >> 5), ids >> 5 < mask_words, 0)
            values = tl.where(words >> (ids & 31) & 1 == 1, values, _NEVER)
        tl.store(target + ids, values, is_kept)
        winners = tl.where(values > maxima, ids, winners)
        maxima = tl.maximum(maxima, values, propagate_nan=tl.PropagateNan.ALL)
    is_number = maxima == maxima
    best = tl.max(tl.where(is_number, maxima, _NEVER))
    token = tl.min(tl.where(maxima == best, winners, width))
    return maxima, tl.where(tl.min(is_number.to(tl.int32)) == 1, best, float("nan")), token


@triton.jit
def _steer(raw: tl.tensor, own: tl.tensor, steering: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Apply the penalty and the biases to `own`, and return the mask and its length."""
    penalty, repeated, mask_words = _float(steering), tl.load(steering + 1), tl.load(steering + 2)
    part = steering + 4
    tl.debug_barrier()
    for start in range(0, repeated, _SPARSE_BLOCK):
        ids, is_named = _read_ids(part, start, repeated, size)
        seen = tl.load(raw + ids, is_named, 0.0).to(tl.float32)  # so an id that occurs twice is penalised once
        tl.store(own + ids, tl.where(seen > 0, tl.div_rn(seen, penalty), seen * penalty), is_named)
    mask = part + repeated
    part = mask + mask_words
    for _ in range(tl.load(steering + 3)):
        count = tl.load(part)
        tl.debug_barrier()
        for start in range(0, count, _SPARSE_BLOCK):
            ids, is_named = _read_ids(part + 1, start, count, size)
            biases = tl.load(part + 1 + count + start + tl.arange(0, _SPARSE_BLOCK), is_named, 0)
            tl.store(own + ids, tl.load(own + ids, is_named, 0.0) + biases.to(tl.float32, bitcast=True), is_named)
        part += 1 + 2 * count
    tl.debug_barrier()
    return mask, mask_words


@triton.jit
def _read_ids(part: tl.tensor, start: tl.tensor, count: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    places = start + tl.arange(0, _SPARSE_BLOCK)
    ids = tl.load(part + places, places < count, -1)
    return ids, (ids >= 0) & (ids < size)


@triton.jit
def _kth_greatest(
    own: tl.tensor, maxima: tl.tensor, best: tl.tensor, k: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """That of the lanes' maxima is a bound below it, and is the same unless two of the k greatest share a lane."""
    lanes, greatest = _ordered(maxima.to(tl.int32, bitcast=True)), _ordered(best.to(tl.int32, bitcast=True))
    low, high = tl.full((), -0x7F800001, tl.int32), greatest  # from minus infinity
    while low < high:
        pivot = _midpoint(low, high)
        is_enough = tl.sum((lanes >= pivot).to(tl.int32)) >= k
        low, high = tl.where(is_enough, pivot, low), tl.where(is_enough, high, pivot - 1)
    high, turn = greatest, 0
    while low < high:
        pivot = tl.where(turn < 3, low + 1, _midpoint(low, high))
        counts, above = tl.zeros((block,), tl.int32), tl.zeros((block,), tl.int32) + high
        for start in tl.range(0, width, block, num_stages=3):
            values = _ordered(tl.load(own + start + tl.arange(0, block)).to(tl.int32, bitcast=True))
            counts += (values >= pivot).to(tl.int32)
            above = tl.where(values >= pivot, tl.minimum(above, values), above)
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count > k, high, tl.where(count == k, low, pivot - 1))
        turn += 1
    return _ordered(low).to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    own: tl.tensor,
    header: tl.tensor,
    best: tl.tensor,
    temperature: tl.tensor,
    top_k_floor: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    top_p, floor, key = _float(header + 4), tl.maximum(top_k_floor, _float(header + 5)), noise_key(header + 6)
    token, refused = -1, _NEVER
    while token < 0:
        maxima, winners = tl.full((block,), _NEVER, tl.float32), tl.zeros((block,), tl.int32)
        total = tl.zeros((block,), tl.float32)
        for start in tl.range(0, width, block, num_stages=3):
            ids = start + tl.arange(0, block)
            scaled = tl.div_rn(tl.load(own + ids) - best, temperature)
            total += tl.where(scaled >= top_k_floor, tl.exp(scaled), 0.0)
            noisy = tl.where((scaled >= floor) & (scaled > refused), scaled + gumbel_noise(key, ids), _NEVER)
            winners, maxima = tl.where(noisy > maxima, ids, winners), tl.maximum(maxima, noisy)
        token = tl.min(tl.where(maxima == tl.max(maxima), winners, width))
        refused = tl.div_rn(tl.load(own + token) - best, temperature)
        if (top_p < 1) & (refused < 0):
            likelier = tl.zeros((block,), tl.float32)
            for start in tl.range(0, width, block, num_stages=3):
                scaled = tl.div_rn(tl.load(own + start + tl.arange(0, block)) - best, temperature)
                likelier += tl.where(scaled > refused, tl.exp(scaled), 0.0)
            token = tl.where(tl.sum(likelier) >= top_p * tl.sum(total), -1, token)
    return token


@triton.jit
def _float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _is_finite(value: tl.tensor) -> tl.tensor:
    return tl.abs(value) < float("inf")


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Turn floats' bits into integers of the same order, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return ((low.to(tl.int64) + high + 1) >> 1).to(tl.int32)
