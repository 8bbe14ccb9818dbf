"""Block quantisation of a matrix, along its input dimension."""

from dataclasses import dataclass

import numpy as np

from infercore.contract import Array
from infercore.models.weights import Affine

_ELEMENTS_AT_ONCE = 1 << 16  # keeps the float32 temporaries in the CPU's cache
_COVERAGES = (1.0, 0.96, 0.92, 0.88, 0.84)


@dataclass(frozen=True)
class QuantizedMatrix:
    """Each weight is `(code - zero_point) * scale`. Four-bit values are packed in pairs, the first in the low half.

    Attributes:
        codes: uint8 `[out, blocks, block_size * bits / 8]`.
        scales: float32 `[out, blocks]`.
        zero_points: uint8 `[out, ceil(blocks / 2)]` with 4 bits. With 8 it is None, and all are 128.
    """

    codes: Array
    scales: Array
    zero_points: Array | None


def quantize(matrix: Array, bits: int, block_size: int, column_scales: Array | None = None) -> QuantizedMatrix:
    """Quantise floats `[out, in]`, times any `column_scales` `[in]`, to 4 or 8 bits, in zero-padded blocks."""
    rows, columns = matrix.shape
    blocks = -(-columns // block_size)
    codes = np.empty((rows, blocks, block_size * bits // 8), np.uint8)
    scales = np.empty((rows, blocks), np.float32)
    zero_points = np.zeros((rows, blocks + blocks % 2), np.uint8)
    step = max(_ELEMENTS_AT_ONCE // columns, 1)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        padded = np.zeros((len(matrix[part]), blocks * block_size), np.float32)
        padded[:, :columns] = matrix[part] if column_scales is None else matrix[part] * column_scales
        # With a block in each column, numpy's sums and broadcasts run along long rows.
        weights = np.ascontiguousarray(padded.reshape(-1, block_size).T)
        levels, scale, zero = _round_to_8_bits(weights) if bits == 8 else _search_4_bits(weights)
        unpacked = (levels + zero).astype(np.uint8).T.reshape(-1, blocks, block_size)
        codes[part] = unpacked if bits == 8 else _pack(unpacked)
        scales[part], zero_points[part, :blocks] = scale.reshape(-1, blocks), zero.reshape(-1, blocks)
    return QuantizedMatrix(codes, scales, None if bits == 8 else _pack(zero_points))


def level_outliers(norm: Affine) -> tuple[Affine, Array]:
    """Return the norm with its largest gains lowered, and the factors for the LM head's columns that undo that.

    Where a kernel rounds its inputs to 8 bits too, one huge channel drowns the rest of its block. GPT-2 has
    such channels, and without this its head would make three times the error of all its layers.
    """
    gain = norm.weight.astype(np.float32)
    shift = np.maximum(np.abs(gain) / (np.median(np.abs(gain)) or np.inf), 1) ** 0.75
    return Affine(gain / shift, None if norm.bias is None else norm.bias / shift), shift


def _round_to_8_bits(weights: Array) -> tuple[Array, Array, Array]:
    scale = np.abs(weights).max(0) / np.float32(127)
    return np.rint(weights / _nonzero(scale)), scale, np.full_like(scale, 128)


def _search_4_bits(weights: Array) -> tuple[Array, Array, Array]:
    """Spread the 16 levels over less and less of each block's range, and keep the grid with the least squared error."""
    low, high = np.minimum(weights.min(0), 0), np.maximum(weights.max(0), 0)
    steps = [_nonzero((high - low) * np.float32(coverage / 15)) for coverage in _COVERAGES]

    def fit(step: Array) -> tuple[Array, Array, Array, Array]:
        zero = np.rint(7.5 - (low + high) / (2 * step)).clip(0, 15)
        levels = np.minimum(np.maximum(np.rint(weights / step), -zero), 15 - zero)
        agreement = np.einsum("ij,ij->j", weights, levels)
        scale = agreement / _nonzero(np.einsum("ij,ij->j", levels, levels))  # by least squares
        return levels, scale, zero, scale * agreement  # the last is the energy that the grid explains

    best = np.argmax([fit(step)[3] for step in steps], axis=0)
    return fit(np.choose(best, steps))[:3]


def _nonzero(values: Array) -> Array:
    return np.where(values == 0, np.float32(1), values)


def _pack(values: Array) -> Array:
    packed: Array = values[..., 0::2] | (values[..., 1::2] << 4)
    return packed
