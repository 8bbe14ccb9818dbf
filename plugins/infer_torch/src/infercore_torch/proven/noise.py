"""The core sampler's noise, added to whole rows of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.kernels.noise import gumbel_noise

_BLOCK = 1024


def perturb(logits: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
    """Take float32 `logits` `[N, V]`, and put -inf for those below `floors`. `keys` has each row's `noise_key`."""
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
    value = tl.load(logits + row * size + tokens, tokens < size, 0.0)
    noisy = value + gumbel_noise(tl.load(keys + row).to(tl.uint32), tokens)
    tl.store(result + row * size + tokens, tl.where(value < tl.load(floors + row), float("-inf"), noisy), tokens < size)
