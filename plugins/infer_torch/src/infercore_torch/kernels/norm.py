"""Norms: one with the residual sum before it, and Gated DeltaNet's with its gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from infercore_torch.kernels.activation import sigmoid
from infercore_torch.kernels.overlap import await_inputs
from infercore_torch.kernels.tuning import Chip
from infercore_torch.weights import Norm

_HEAD_BLOCK = 4


def add_norm(chip: Chip, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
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
        **chip.launch_options,
    )
    return result


def gated_norm(x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
    count, heads, width = x.shape
    result = torch.empty_like(gate, dtype=norm.dtype)
    block = triton.next_power_of_2(width)
    _gated_norm[count, triton.cdiv(heads, _HEAD_BLOCK)](
        x, gate, norm.gain, result, norm.spec.epsilon, heads, width, _HEAD_BLOCK, block
    )
    return result


@triton.jit
def _gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    result: tl.tensor,
    epsilon: tl.constexpr,
    heads: tl.constexpr,
    width: tl.constexpr,
    head_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    head, columns = tl.program_id(1) * head_block + tl.arange(0, head_block)[:, None], tl.arange(0, block)[None, :]
    own = (tl.program_id(0).to(tl.int64) * heads + head) * width + columns
    inside = (head < heads) & (columns < width)
    value, opening = tl.load(x + own, inside, 0.0), tl.load(gate + own, inside, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 1) / width + epsilon)[:, None]
    value *= tl.load(gain + columns, columns < width, 0.0) * opening * sigmoid(opening)
    tl.store(result + own, value.to(result.dtype.element_ty), inside)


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
    overlaps: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    own = tl.program_id(0).to(tl.int64) * width + columns
    gains = tl.load(gain + columns, inside)
    await_inputs(overlaps)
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
