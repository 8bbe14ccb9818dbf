"""The ways in which safetensors store a matrix. Each gives any of its rows as floats, and some as blocks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.blocks import FLOATS, BlockFormat
from infercore.models.ggml import BLOCK, MXFP4, joined
from infercore.models.packed import PackedMatrix
from infercore.models.schemes import Scheme
from infercore.models.tensors import FLOAT_TYPES, Tensor

_DECODED_AT_ONCE = 1 << 19  # weights


class Encoding(ABC):
    """Made from headers alone. `tensors` are by role, as in `WeightNames.stored`, and for one expert of any stack.

    Attributes:
        format: The block format that holds it with no loss.
    """

    format: BlockFormat = FLOATS[0]

    def __init__(self, tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme) -> None:
        self._tensors, self._scheme, (self.rows, self.columns) = tensors, scheme, shape
        self._check()

    def floats(self, rows: Array) -> Array:
        """Return `[len(rows), columns]`, as float32 unless they are stored as other floats."""
        weights, step = np.empty((len(rows), self.columns), np.float32), max(_DECODED_AT_ONCE // self.columns, 1)
        with np.errstate(all="ignore"):  # a damaged scale fails the request whose logits it reaches
            for first in range(0, len(rows), step):
                weights[first : first + step] = self._decoded(rows[first : first + step])
        return weights

    def blocks(self, rows: Array) -> Array:
        """Return uint8 `[len(rows), bytes]`, in `format`."""
        return self.floats(rows).view(np.uint8)

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _decoded(self, rows: Array) -> Array: ...

    def _tensor(self, role: str, types: tuple[str, ...] = FLOAT_TYPES, *shapes: tuple[int, ...]) -> Tensor:
        if (tensor := self._tensors.get(role)) is None:
            raise ModelError(f"{next(iter(self._tensors.values())).name} is quantised, but lacks its {role}.")
        if tensor.dtype not in types:
            raise ModelError(f"The tensor {tensor.name} is {tensor.dtype}. infercore reads {', '.join(types)} there.")
        if shapes and tensor.shape not in shapes:
            raise self._misshapen(tensor)
        return tensor

    def _span(self, axis: int, count: int) -> int:
        """Return how many rows or columns share each of `count` scales."""
        length, stated = (self.rows, self.columns)[axis], self._scheme.spans[axis]
        if stated and count == -(-length // stated):
            return stated
        if not count or length % count:
            raise self._misshapen(self._tensors["scales"])
        return length // count

    def _misshapen(self, tensor: Tensor) -> ModelError:
        implied = f"a matrix of {self.rows, self.columns}"
        return ModelError(f"The shape of {tensor.name} is {tensor.shape}, but config.json implies {implied}.")


class Floats(Encoding):
    def _check(self) -> None:
        self._weight = self._tensor("weight", FLOAT_TYPES, (self.rows, self.columns))
        self.format = next((each for each in FLOATS if each.name == self._weight.dtype), FLOATS[0])

    def floats(self, rows: Array) -> Array:
        return super().floats(rows) if self._weight.dtype == "F64" else self._decoded(rows)

    def _decoded(self, rows: Array) -> Array:
        return self._weight.take(rows)


class Float8(Encoding):
    """A scale multiplies the whole matrix, a row or a block, even one that is called an inverse."""

    def _check(self) -> None:
        self._weight = self._tensor("weight", ("F8_E4M3", "F8_E5M2"), (self.rows, self.columns))
        scales = self._tensor("scales", (*FLOAT_TYPES, "F8_E8M0"))
        self._scales = scales.reshaped((*scales.shape, 1, 1)[: max(len(scales.shape), 2)])
        if len(self._scales.shape) > 2:
            raise self._misshapen(scales)
        self._height, self._width = map(self._span, (0, 1), self._scales.shape)

    def _decoded(self, rows: Array) -> Array:
        codes, scales = self._weight.take(rows), self._scales.take(rows // self._height).astype(np.float32)
        weights: Array = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)[codes.view(np.uint8)]
        weights *= scales.repeat(self._width, axis=1)[:, : self.columns]
        return weights


class Mxfp4(Encoding):
    """As gpt-oss and MLX store it: two codes a byte, the first in the low half, and the exponents apart."""

    format = MXFP4

    def _check(self) -> None:
        self._scales = self._tensor("scales", ("U8",), (self.rows, self.columns // BLOCK))
        if "blocks" in self._tensors:
            self._codes = self._tensor("blocks", ("U8",), (*self._scales.shape, BLOCK // 2))
        else:
            self._codes = self._tensor("weight", ("U32",), (self.rows, self.columns // 8))
        if self.columns % BLOCK:
            raise self._misshapen(self._codes)

    def blocks(self, rows: Array) -> Array:
        return joined(MXFP4, unpacked(self._codes.take(rows), 4), self._scales.take(rows))

    def _decoded(self, rows: Array) -> Array:
        return MXFP4.decode(self.blocks(rows).reshape(-1, MXFP4.block_bytes)).reshape(len(rows), -1)


class MlxAffine(Encoding):
    def _check(self) -> None:
        self._parts = self._tensor("weight", ("U32",)), self._tensor("scales"), self._tensor("offsets")
        for tensor in (tensor for tensor in self._parts if tensor.shape[:-1] != (self.rows,)):
            raise self._misshapen(tensor)

    def packed(self, rows: Array) -> PackedMatrix:
        codes, scales, offsets = (each.take(rows) for each in self._parts)
        return PackedMatrix.checked(self._parts[0].name, codes, scales, offsets, self.columns)

    def _decoded(self, rows: Array) -> Array:
        return self.packed(rows).unpack()


def unpacked(words: Array, bits: int) -> Array:
    """Return each row's numbers of 4 or 8 bits, from the lowest bits up, as uint8."""
    octets = words.reshape(len(words), -1).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)
