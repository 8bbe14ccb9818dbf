"""The ways in which safetensors store a matrix. Each gives any of its rows as floats, and some as blocks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.blocks import FLOATS, BlockFormat
from infercore.models.ggml import BLOCK, MXFP4, Q5_0, integer_format, joined
from infercore.models.packed import PackedMatrix
from infercore.models.schemes import Scheme
from infercore.models.tensors import FLOAT_TYPES, Tensor

_DECODED_AT_ONCE = 1 << 19  # weights
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight rows' codes in their word
_TO_FLOATS = "Run it in floats, with --quantize none."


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
        return joined(MXFP4, _fields(self._codes.take(rows), 4), self._scales.take(rows))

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


class Integers(Encoding):
    """Each weight is `(code - zero) * scale`, with a zero point and a scale for each group of a row's columns."""

    _bits: int
    _width: int

    def blocks(self, rows: Array) -> Array:
        if self.format.size == 1:
            return super().blocks(rows)
        name, groups = self._tensors["scales"].name, np.arange(0, self.columns, BLOCK) // self._width
        if not np.array_equal(self._groups, groups.repeat(BLOCK)):
            raise ModelError(f"{name} is for reordered columns. Set desc_act to true in config.json.")
        codes, (zeros, stored) = self._codes(rows), self._grid(rows)
        if self.format == Q5_0:
            codes += (16 - zeros).take(groups, axis=1).repeat(BLOCK, axis=1)
        elif (zeros != 2 ** (self._bits - 1)).any():
            raise ModelError(f"{name} has zero points that are not symmetric. Set sym to false in config.json.")
        with np.errstate(over="ignore"):
            scales = stored.astype("<f2")
        if np.isinf(scales).any():
            raise ModelError(f"{name} is beyond the range of float16. {_TO_FLOATS}")
        return joined(self.format, codes, scales.take(groups, axis=1))

    @abstractmethod
    def _codes(self, rows: Array) -> Array:
        """Return uint8 `[len(rows), columns]`."""

    @abstractmethod
    def _grid(self, rows: Array) -> tuple[Array, Array]:
        """Return the zero points, as uint8, and the scales. Both are `[len(rows), groups]`."""

    def _choose_format(self, groups: int, *, is_symmetric: bool, is_reordered: bool) -> None:
        self._count, self._width = groups, self._span(1, groups)
        if not (is_reordered or self._width % BLOCK or self.columns % BLOCK):
            self.format = integer_format(self._bits, is_symmetric) or self.format

    @cached_property
    def _groups(self) -> Array:
        """The group of each column. compressed-tensors writes -1 where it has not reordered them."""
        if "groups" in self._tensors:
            groups = (tensor := self._tensor("groups", ("I32", "I64"), (self.columns,))).take()
            if (groups != -1).any():
                if groups.min() < 0 or groups.max() >= self._count:
                    raise ModelError(f"{tensor.name} names a group that has no scale. The checkpoint is damaged.")
                return groups
        return np.arange(self.columns) // self._width

    def _decoded(self, rows: Array) -> Array:
        zeros, scales = (each.astype(np.float32).take(self._groups, axis=1) for each in self._grid(rows))
        weights: Array = (self._codes(rows) - zeros) * scales
        return weights


class CompressedIntegers(Integers):
    """compressed-tensors' pack-quantized. Its words run along a row's codes, and down a column of zero points."""

    def _check(self) -> None:
        shapes = {(self.rows, -(-self.columns * bits // 32)): bits for bits in (4, 8)}
        self._words, self._scales = self._tensor("packed", ("I32",), *shapes), self._tensor("scales")
        self._bits, groups = shapes[self._words.shape[0], self._words.shape[1]], (0, *self._scales.shape)[-1]
        self._tensor("scales", FLOAT_TYPES, (self.rows, groups))
        is_symmetric = "zeros" not in self._tensors
        if not is_symmetric:
            self._tensor("zeros", ("I32",), (-(-self.rows * self._bits // 32), groups))
        self._choose_format(groups, is_symmetric=is_symmetric, is_reordered="groups" in self._tensors)

    def _codes(self, rows: Array) -> Array:
        return _fields(self._words.take(rows), self._bits)[:, : self.columns]

    def _grid(self, rows: Array) -> tuple[Array, Array]:
        scales = self._scales.take(rows)
        if "zeros" not in self._tensors:
            return np.full(scales.shape, 2 ** (self._bits - 1), np.uint8), scales
        words, places = np.divmod(rows, 32 // self._bits)
        return _field(self._tensors["zeros"].take(words), places, self._bits), scales


class Gptq(Integers):
    """All is stored `[in, out]`. Its words run along a row's codes, and across the rows' zero points."""

    def _check(self) -> None:
        shapes = {(self.columns * bits / 32, self.rows): bits for bits in (4, 8)}
        self._words = self._tensor("qweight", ("I32",))
        if (bits := shapes.get(self._words.shape)) is None:  # type: ignore[call-overload]
            raise self._misshapen(self._words)
        self._check_grid(bits)

    def _check_grid(self, bits: int) -> None:
        self._bits, groups = bits, (*self._tensor("scales").shape, 0)[0]
        self._scales = self._tensor("scales", FLOAT_TYPES, (groups, self.rows)).transposed()
        self._zeros = self._tensor("zeros", ("I32",), (groups, -(-self.rows * bits // 32))).transposed()
        self._choose_format(groups, is_symmetric=self._scheme.is_symmetric, is_reordered=self._scheme.is_reordered)

    def _codes(self, rows: Array) -> Array:
        return _fields(self._words.transposed().take(rows), self._bits)

    def _grid(self, rows: Array) -> tuple[Array, Array]:
        words, places = np.divmod(rows, 32 // self._bits)
        zeros = self._zeros.take(words).view("<u4")
        if self._scheme.has_lowered_zeros:  # by whole words, since a zero point of 0 has borrowed from the next
            zeros += np.uint32(0xFFFFFFFF // (2**self._bits - 1))
        return _field(zeros, places, self._bits), self._scales.take(rows)


class Awq(Gptq):
    """AutoAWQ's GEMM layout, where the codes' words also run across the rows, in an order of its own."""

    def _check(self) -> None:
        self._words = self._tensor("qweight", ("I32",), (self.columns, -(-self.rows // 8)))
        self._check_grid(4)

    def _codes(self, rows: Array) -> Array:
        needed, words = np.unique(rows // 8, return_inverse=True)
        octets = self._words.transposed().take(needed).view(np.uint8).reshape(len(needed), -1, 4)
        places = _AWQ_PLACES[rows % 8].astype(np.uint8)
        codes: Array = octets[words, :, places // 2] >> (places % 2 * 4)[:, None] & 15
        return codes

    def _grid(self, rows: Array) -> tuple[Array, Array]:
        return _field(self._zeros.take(rows // 8), _AWQ_PLACES[rows % 8], 4), self._scales.take(rows)


def encoding_of(tensors: Mapping[str, Tensor], scheme: Scheme) -> type[Encoding]:
    if "qweight" in tensors:
        if scheme.method not in ("awq", "gptq"):
            raise ModelError(
                f"config.json needs a quantization_config that says how to read {tensors['qweight'].name}."
            )
        return Awq if scheme.method == "awq" else Gptq
    if "weight" not in tensors:
        return Mxfp4 if "blocks" in tensors else CompressedIntegers
    if tensors["weight"].dtype == "U32":
        return Mxfp4 if "scales" in tensors and tensors["scales"].dtype == "U8" else MlxAffine
    return Float8 if tensors["weight"].dtype.startswith("F8") else Floats


def _fields(words: Array, bits: int) -> Array:
    """Return each row's numbers of 4 or 8 bits, from the lowest bits up, as uint8."""
    octets = words.reshape(len(words), -1).view(np.uint8)
    if bits == 8:
        return octets
    pairs = octets.astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _field(words: Array, places: Array, bits: int) -> Array:
    """Return the number that each row has at its place in its words."""
    numbers: Array = words.view("<u4") >> (places * bits).astype(np.uint32)[:, None] & 2**bits - 1
    return numbers.astype(np.uint8)
