"""Matmuls with torch's own kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from infercore.models import ExpertsSpec
from infercore_torch.packing import Packed, unpack_4_bits
from infercore_torch.precision import GROUP

Matmul: TypeAlias = Callable[[Tensor], Tensor]
"""Takes `[T, in]` and returns `[T, out]`, of the same type."""

_TILE_ROWS = 512  # a multiple of the 64 rows that the CPU's 4-bit layout interleaves
_WORTH_WIDENING = 12


@dataclass(frozen=True)
class RoutingRule:
    """How a layer chooses and weighs its experts. `choice_bias` and `scales` are float32 `[count]`."""

    spec: ExpertsSpec
    choice_bias: Tensor | None = None
    scales: Tensor | None = None


@dataclass(frozen=True)
class Routing:
    """Which experts each of `T` positions goes through. A pair is an index into `chosen`, flattened.

    Attributes:
        shares: float32 `[T, chosen]`, and `chosen` is int32 likewise.
        tiles: For the Triton kernels, the pairs sorted by expert: each tile's expert `[N]`, or -1, and its pairs
            `[N, rows]`, padded with their count. With None, each pair is a tile.
    """

    shares: Tensor
    chosen: Tensor
    tiles: tuple[Tensor, Tensor] | None = None


class RoutedMatmul(Protocol):
    def __call__(self, x: Tensor, routing: Routing | None = None) -> Tensor:
        """With `routing` it is grouped: `x` has a row for each position or pair, and the result one for each pair."""


def dense_matmul(weight: Tensor, bias: Tensor | None) -> Matmul:
    if weight.device.type == "cpu" and _is_emulated(weight.dtype):
        return partial(_widening_matmul, weight, bias)
    return partial(functional.linear, weight=weight, bias=bias)


def packed_matmul(matrix: Packed) -> Matmul:
    """Multiply by the padded matrix, on the CPU or MPS. It may rearrange 4-bit codes in place."""
    codes, scales = matrix.codes, matrix.scales
    if matrix.bits == 8:
        return lambda x: torch._weight_int8pack_mm(x, codes, scales)
    if codes.device.type == "mps":
        codes = torch._convert_weight_to_int4pack(codes, 2)
        return lambda x: torch._weight_int4pack_mm(x, codes, GROUP, scales)
    for tile in codes.split(_TILE_ROWS):
        tile.copy_(torch._convert_weight_to_int4pack_for_cpu(unpack_4_bits(tile).int(), 1))
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, codes, GROUP, scales)


def unpadded(matmul: Matmul, matrix: Packed, shape: tuple[int, ...], bias: Tensor | None) -> Matmul:
    """Turn a matmul with a padded matrix into one with the original `shape` and its bias."""
    outputs, padding = shape[0], matrix.inputs - shape[1]
    if outputs == len(matrix.codes) and not padding and bias is None:
        return matmul

    def multiply(x: Tensor) -> Tensor:
        result = matmul(functional.pad(x, (0, padding)) if padding else x)[:, :outputs]
        return result.contiguous() if bias is None else result + bias

    return multiply


def _is_emulated(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return False
    checks = torch.ops.mkldnn
    check = checks._is_mkldnn_bf16_supported if dtype == torch.bfloat16 else checks._is_mkldnn_fp16_supported
    return not (torch.backends.mkldnn.is_available() and check())


def _widening_matmul(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    """Without 16-bit instructions, torch takes as long for each row of `x` as for one alone. Float32 does not."""
    if len(x) < _WORTH_WIDENING:
        return functional.linear(x, weight, bias)
    wide = x.float()
    result = torch.cat([functional.linear(wide, tile.float()) for tile in weight.split(_TILE_ROWS)], 1)
    return (result if bias is None else result.add_(bias)).to(x.dtype)
