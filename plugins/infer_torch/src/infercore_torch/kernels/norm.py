"""The residual sum and the norm after it, with a program for each position."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.weights import Norm


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    count, width = residual.shape
    result = torch.empty_like(residual, dtype=norm.dtype)
    block = triton.next_power_of_2(width)
    _add_norm[(count,)](
        residual,
        update,
        norm.gain,
        norm.bias,
        result,
        epsilon=norm.spec.epsilon,
        centred=norm.spec.kind == "layer",
        width=width,
        block=block,
        num_warps=min(max(block // 128, 1), 32),  # at 4 numbers a thread, 16-bit and 32-bit loads share a layout
    )
    return result


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    epsilon: tl.constexpr,
    centred: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    own = tl.program_id(0).to(tl.int64) * width + columns
    gains = tl.load(gain + columns, inside)  # asked for early, so that its wait overlaps the others
    x = tl.load(residual + own, inside, 0.0)
    if update is not None:
        x += tl.load(update + own, inside, 0.0).to(tl.float32)
        tl.store(residual + own, x, inside)
    if centred:
        x = tl.where(inside, x - tl.sum(x) / width, 0.0)
    x = x * tl.rsqrt(tl.sum(x * x) / width + epsilon) * gains
    if bias is not None:
        x += tl.load(bias + columns, inside)
    tl.store(result + own, x.to(result.dtype.element_ty), inside)
