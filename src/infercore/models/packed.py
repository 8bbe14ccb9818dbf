"""Matrices that a checkpoint stores already quantised, in MLX's affine format."""

from dataclasses import dataclass

import numpy as np

from infercore.contract import Array, ModelError

_BITS, _GROUP_SIZES = (2, 3, 4, 5, 6, 8), (32, 64, 128)
_ELEMENTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class PackedMatrix:
    """Each weight is `code * scale + offset`, with a scale and an offset for each `group_size` inputs.

    Attributes:
        codes: uint32 `[out, in * bits / 32]`. A row is one stream of bits, the lowest first.
        scales: Floats `[out, in / group_size]`, as are the `offsets`.
    """

    codes: Array
    scales: Array
    offsets: Array
    bits: int
    group_size: int

    @classmethod
    def checked(cls, name: str, codes: Array, scales: Array, offsets: Array, columns: int) -> "PackedMatrix":
        """The shapes give the format, which may differ from one matrix to the next."""
        if codes.dtype == np.uint32 and codes.ndim == 2 and offsets.shape == scales.shape:
            for bits in (bits for bits in _BITS if bits * columns == 32 * codes.shape[1]):
                for size in (size for size in _GROUP_SIZES if scales.shape == (len(codes), columns / size)):
                    return cls(codes, scales, offsets, bits, size)
        raise ModelError(
            f"{name} has codes of {codes.shape} and scales of {scales.shape}, which do not fit {columns} inputs."
        )

    def unpack(self) -> Array:
        """Return float32 `[out, in]`."""
        weights = np.empty((*self.scales.shape, self.group_size), np.float32)
        step = max(_ELEMENTS_AT_ONCE // weights[0].size, 1)
        for start in range(0, len(weights), step):
            rows = slice(start, start + step)
            bits = np.unpackbits(self.codes[rows].astype("<u4").view(np.uint8), bitorder="little")
            codes = bits.reshape(*weights[rows].shape, self.bits) @ (1 << np.arange(self.bits)).astype(np.uint8)
            scales, offsets = (each[rows, :, None].astype(np.float32) for each in (self.scales, self.offsets))
            weights[rows] = codes * scales + offsets
        return weights.reshape(len(weights), -1)
