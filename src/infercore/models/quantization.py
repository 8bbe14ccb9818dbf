"""Symmetric block quantisation of a matrix, along its input dimension."""

from dataclasses import dataclass

import numpy as np

from infercore.contract import Array

_ELEMENTS_AT_ONCE = 1 << 18  # keeps the float32 temporaries in the CPU's cache


@dataclass(frozen=True)
class QuantizedMatrix:
    """Each weight is `(code - 2 ** (bits - 1)) * scale`.

    Attributes:
        codes: uint8 `[out, blocks, block_size * bits / 8]`. With 4 bits, the low half of a byte comes first.
        scales: float32 `[out, blocks]`.
    """

    codes: Array
    scales: Array


def quantize(matrix: Array, bits: int, block_size: int) -> QuantizedMatrix:
    """Quantise floats `[out, in]` to 4 or 8 bits. The last block of each row is padded with zeros."""
    rows, columns = matrix.shape
    blocks = -(-columns // block_size)
    codes = np.empty((rows, blocks, block_size * bits // 8), np.uint8)
    scales = np.empty((rows, blocks), np.float32)
    step = max(_ELEMENTS_AT_ONCE // columns, 1)
    for start in range(0, rows, step):
        part = matrix[start : start + step]
        padded = np.zeros((len(part), blocks * block_size), np.float32)
        padded[:, :columns] = part
        levels, scales[start : start + step] = _round(padded.reshape(len(part), blocks, block_size), bits)
        codes[start : start + step] = levels if bits == 8 else levels[..., 0::2] | (levels[..., 1::2] << 4)
    return QuantizedMatrix(codes, scales)


def _round(blocks: Array, bits: int) -> tuple[Array, Array]:
    # There is one more level below zero than above it. The scale's sign gives that level to the largest weight.
    half = 2 ** (bits - 1)
    largest = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    scales = largest / np.float32(-half)
    levels = np.rint(blocks / np.where(scales == 0, np.float32(1), scales)).clip(-half, half - 1)
    return (levels + half).astype(np.uint8), scales[..., 0]
