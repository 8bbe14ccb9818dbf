"""Moves a matrix to a device, a few rows at a time, as floats or as packed integers.

The formats are those of torch's own kernels. The device does the packing, because the core's quantiser, in numpy,
would take minutes for a large model at every start.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infercore.contract import Array
from infercore.models import BlockMatrix
from infercore_torch.arena import Arena
from infercore_torch.precision import GROUP

_ROW_MULTIPLE = 32  # the most that any device's kernel asks for
_COVERAGES = (1.0, 0.96, 0.92, 0.88, 0.84)


@dataclass(frozen=True)
class Packed:
    """A matrix, padded with zeros to `[N, K]`, where 32 divides N and `GROUP` divides K.

    Attributes:
        codes: With 8 bits, int8 `[N, K]`. With 4, uint8 `[N, K / 2]`, the first of each pair in the high half.
        scales: With 8 bits, `[N]`, and a weight is `code * scale`. With 4, `[K / GROUP, N, 2]`, which holds
            scales and offsets, and a weight is `(code - 8) * scale + offset`.
    """

    codes: Tensor
    scales: Tensor

    @property
    def bits(self) -> int:
        return 8 if self.codes.dtype == torch.int8 else 4

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] * 8 // self.bits


@dataclass(frozen=True)
class StoredRows:
    """A matrix whose parts are in block formats. Only the rows that a slice asks for are read, as floats."""

    parts: list[BlockMatrix]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0].columns

    def __getitem__(self, rows: slice) -> Array:
        pieces, first = [], 0
        for part in self.parts:
            if len(own := part[max(rows.start - first, 0) : max(rows.stop - first, 0)]):
                pieces.append(own.floats())
            first += len(part)
        return np.concatenate(pieces, dtype=np.float32) if len(pieces) > 1 else pieces[0]


Rows: TypeAlias = Array | StoredRows


def as_tensor(array: Array) -> Tensor:
    """Share a contiguous array's memory. torch does not know numpy's add-on bfloat16."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(np.ascontiguousarray(array).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.ascontiguousarray(array, np.float32 if array.dtype == np.float64 else None))


def place(matrix: Rows, dtype: torch.dtype, arena: Arena) -> Tensor:
    placed = arena.empty(matrix.shape, dtype)
    for rows, piece in _pieces(matrix, arena.device):
        placed[rows] = piece
    return placed


def pack(matrix: Rows, bits: int, dtype: torch.dtype, arena: Arena) -> Packed:
    outputs, inputs = matrix.shape[0] + -matrix.shape[0] % _ROW_MULTIPLE, matrix.shape[1] + -matrix.shape[1] % GROUP
    codes = arena.empty((outputs, inputs * bits // 8), torch.int8 if bits == 8 else torch.uint8).zero_()
    scales = arena.empty((outputs,) if bits == 8 else (inputs // GROUP, outputs, 2), dtype).zero_()
    end = 0
    for piece in packed_pieces(matrix, bits, dtype, arena.device):
        rows = slice(end, end := end + len(piece.codes))
        codes[rows], scales[rows if bits == 8 else (slice(None), rows)] = piece.codes, piece.scales
    return Packed(codes, scales)


def packed_pieces(matrix: Rows, bits: int, dtype: torch.dtype, device: torch.device) -> Iterator[Packed]:
    """Yield a few rows at a time, with only their columns padded."""
    for _, piece in _pieces(matrix, device):
        weights = functional.pad(piece.float(), (0, -matrix.shape[1] % GROUP))
        if bits == 8:
            yield Packed(*_round_to_8_bits(weights, dtype))
        else:
            yield Packed(*_fit_4_bits(weights.view(len(weights), -1, GROUP), dtype))


def unpack_4_bits(codes: Tensor) -> Tensor:
    """Return uint8 `[N, K]`."""
    return torch.stack((codes >> 4, codes & 15), -1).flatten(1)


def row_slices(shape: tuple[int, ...], device: torch.device) -> list[slice]:
    """Cut a matrix into as many rows as are worth converting at once."""
    elements = 1 << (18 if device.type == "cpu" else 23)  # a CPU's temporaries stay in its cache
    step = max(elements // math.prod(shape[1:]), 1)
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def _pieces(matrix: Rows, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    for rows in row_slices(matrix.shape, device):
        yield rows, as_tensor(matrix[rows]).to(device)


def _round_to_8_bits(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (weights.abs().amax(1, keepdim=True) / 127).to(dtype)
    return (weights / _nonzero(scale)).round_().clamp_(-127, 127).to(torch.int8), scale[:, 0]


def _fit_4_bits(groups: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Choose the grid that `infercore.models.quantize` would. One level is zero: a free offset makes worse models."""
    low, high = groups.amin(-1, keepdim=True).clamp_(max=0), groups.amax(-1, keepdim=True).clamp_(min=0)

    def fit(step: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        zero = (7.5 - (low + high) / (2 * step)).round_().clamp_(0, 15)
        levels = (groups / step).round_().clamp_(-zero, 15 - zero)
        agreement = (groups * levels).sum(-1, keepdim=True)
        scale = agreement / _nonzero((levels * levels).sum(-1, keepdim=True))
        return levels, scale, zero, scale * agreement

    steps = torch.cat([_nonzero((high - low) * (coverage / 15)) for coverage in _COVERAGES], -1)
    explained = torch.cat([fit(step)[3] for step in steps.split(1, -1)], -1)
    levels, scale, zero, _ = fit(steps.gather(-1, explained.argmax(-1, keepdim=True)))
    codes, scale = levels.add_(zero).to(torch.uint8).flatten(1), scale.to(dtype)
    return codes[:, 0::2] * 16 + codes[:, 1::2], torch.cat((scale, (8 - zero).to(dtype) * scale), -1).transpose(0, 1)


def _nonzero(values: Tensor) -> Tensor:
    return values.float().masked_fill(values == 0, 1)
