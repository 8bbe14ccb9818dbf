"""The core sampler's Gumbel noise. It finishes the MurmurHash3 that `infercore.sampling.noise_key` begins."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def perturb(logits: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
    result = torch.empty_like(logits)
    count, size = logits.shape
    _perturb[count, triton.cdiv(size, _BLOCK)](logits, floors, keys, result, size, _BLOCK)
    return result


@triton.jit
def _perturb(
    logits: tl.tensor, floors: tl.tensor, keys: tl.tensor, result: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * block + tl.arange(0, block)
    word = _roll(tokens.to(tl.uint32) * 0xCC9E2D51, 15) * 0x1B873593
    state = (_roll(word ^ tl.load(keys + row).to(tl.uint32), 13) * 5 + 0xE6546B64) ^ 20
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    uniform = (((state ^ (state >> 16)) >> 9).to(tl.float32) + 0.5) / 8388608.0
    value = tl.load(logits + row * size + tokens, tokens < size, 0.0)
    noisy = tl.where(value < tl.load(floors + row), float("-inf"), value - tl.log(-tl.log(uniform)))
    tl.store(result + row * size + tokens, noisy, tokens < size)


@triton.jit
def _roll(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (word << bits) | (word >> (32 - bits))
