"""Matrices of integer codes, as compressed-tensors, GPTQ and AWQ store them."""

from abc import abstractmethod
from functools import cached_property

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.encodings import Encoding, unpacked
from infercore.models.ggml import BLOCK, Q5_0, integer_format, joined
from infercore.models.tensors import FLOAT_TYPES

_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # of eight rows' codes in their word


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
            raise ModelError(f"{name} is beyond the range of float16. Run it in floats, with --quantize none.")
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
        return unpacked(self._words.take(rows), self._bits)[:, : self.columns]

    def _grid(self, rows: Array) -> tuple[Array, Array]:
        scales = self._scales.take(rows)
        if "zeros" not in self._tensors:
            return np.full(scales.shape, 2 ** (self._bits - 1), np.uint8), scales
        words, places = np.divmod(rows, 32 // self._bits)
        return _field(self._tensors["zeros"].take(words), places, self._bits), scales


class Gptq(Integers):
    """All is stored `[in, out]`. Its words run along a row's codes, and across the rows' zero points."""

    def _check(self) -> None:
        shapes = {(-(-self.columns * bits // 32), self.rows): bits for bits in (4, 8)}
        self._words = self._tensor("qweight", ("I32",), *shapes)
        self._check_grid(shapes[self._words.shape[0], self.rows])

    def _check_grid(self, bits: int) -> None:
        self._bits, groups = bits, (*self._tensor("scales").shape, 0)[0]
        self._scales = self._tensor("scales", FLOAT_TYPES, (groups, self.rows)).transposed()
        self._zeros = self._tensor("zeros", ("I32",), (groups, -(-self.rows * bits // 32))).transposed()
        self._choose_format(groups, is_symmetric=self._scheme.is_symmetric, is_reordered=self._scheme.is_reordered)

    def _codes(self, rows: Array) -> Array:
        return unpacked(self._words.transposed().take(rows), self._bits)[:, : self.columns]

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


def _field(words: Array, places: Array, bits: int) -> Array:
    """Return the number that each row has at its place in its words."""
    numbers: Array = words.view("<u4") >> (places * bits).astype(np.uint32)[:, None] & 2**bits - 1
    return numbers.astype(np.uint8)
