"""A matrix as the tuned path holds it: floats, our own 8 or 4 bits, or a block format with the file's exact values.

A file's blocks have odd sizes, such as 18 or 210 bytes, which a GPU could only read a byte or two at a time. So each
field becomes an array of its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from infercore.models import BlockMatrix
from infercore_torch.arena import Arena
from infercore_torch.ggml import SCHEMES, Fields, Scheme, bit_fields
from infercore_torch.packing import Packed, row_slices, unpack_4_bits
from infercore_torch.precision import GROUP

FLOATS = Scheme(0, 0, 0, 0)
"""`low` has the weights themselves."""
INT8 = Scheme(8, 0, 0, 0, zero=128)
"""A row has one scale."""
INT4 = Scheme(4, GROUP, GROUP, 0, zero=8)
"""`scales` has each block's scale and then its offset."""


class Planes(NamedTuple):
    """`Fields`, each with a row for each of the matrix's.

    Attributes:
        low: Codes of 8 bits, or the lowest 4 bits of shorter ones, from a byte's lowest bits up. They are dealt to
            16-bit words a run at a time, so that the same place in a run of words holds neighbouring weights.
        high: The fifth bit and any sixth, in the same order.
    """

    low: Tensor
    high: Tensor | None = None
    scales: Tensor | None = None
    factors: Tensor | None = None
    minimum_scales: Tensor | None = None
    minimums: Tensor | None = None

    @classmethod
    def of(cls, scheme: Scheme, fields: Fields) -> "Planes":
        codes = fields.codes.unflatten(1, (-1, scheme.places, scheme.run)).transpose(2, 3).flatten(1)
        low = codes if scheme.bits == 8 else _packed_bits(codes & 15, 4)
        high = _packed_bits(codes >> 4, scheme.bits - 4) if scheme.bits in (5, 6) else None
        return cls._make((low, high, *fields[1:]))

    @classmethod
    def joined(cls, pieces: Iterable["Planes"], rows: int, arena: Arena) -> "Planes":
        """Copy pieces of `rows` in all, from top to bottom. It holds on to none."""
        whole, end = None, 0
        for piece in pieces:
            whole = whole or piece.empty_like(rows, arena)
            whole.put(end, piece)
            end += len(piece.low)
        assert whole is not None
        return whole

    def empty_like(self, rows: int, arena: Arena) -> "Planes":
        return Planes._make(None if each is None else arena.empty((rows, each.shape[1]), each.dtype) for each in self)

    def put(self, row: int, piece: "Planes") -> None:
        for plane, values in zip(self, piece, strict=True):
            if plane is not None and values is not None:
                plane[row : row + len(values)] = values


@dataclass(frozen=True)
class PlanarMatrix:
    """The matrices of so many `experts`, one below the other.

    Attributes:
        columns: The planes may have more, which hold zeros.
        levels: The level of each code as float32, for a scheme that lists them.
    """

    scheme: Scheme
    planes: Planes
    columns: int
    levels: Tensor | None = None
    experts: int = 1

    @classmethod
    def of(cls, parts: list[BlockMatrix], arena: Arena) -> "PlanarMatrix":
        """Read parts that have the same format, a few rows at a time."""
        stored, columns, device = parts[0].format, parts[0].columns, arena.device
        scheme = SCHEMES[stored.name]

        def read(piece: BlockMatrix) -> Planes:
            assert scheme.split is not None
            fields = scheme.split(torch.from_numpy(piece.read()).to(device).view(-1, stored.block_bytes))
            return Planes.of(
                scheme, Fields._make(None if own is None else own.reshape(len(piece), -1) for own in fields)
            )

        pieces = (read(part[span]) for part in parts for span in row_slices((len(part), columns), device))
        levels = torch.tensor(scheme.levels, dtype=torch.float32, device=device) if scheme.levels else None
        return cls(scheme, Planes.joined(pieces, sum(map(len, parts)), arena), columns, levels)

    @classmethod
    def of_packed(cls, packed: Iterable[Packed], shape: tuple[int, ...], bits: int, arena: Arena) -> "PlanarMatrix":
        """Take pieces with no rows of padding."""

        def convert(piece: Packed) -> Planes:
            if bits == 8:
                return Planes.of(INT8, Fields(piece.codes.view(torch.uint8) ^ 128, piece.scales[:, None]))
            return Planes.of(INT4, Fields(unpack_4_bits(piece.codes), piece.scales.transpose(0, 1).flatten(1)))

        return cls(INT8 if bits == 8 else INT4, Planes.joined(map(convert, packed), shape[0], arena), shape[1])

    def __len__(self) -> int:
        return len(self.planes.low)

    def for_experts(self, count: int, arena: Arena) -> "PlanarMatrix":
        """Return room for so many matrices like this one."""
        return replace(self, planes=self.planes.empty_like(count * len(self), arena), experts=count)

    def look_up(self, indexes: Tensor) -> Tensor:
        """Return rows of the matrix as new float32. The host takes no part, so a CUDA graph can hold this."""
        own = Planes._make(None if plane is None else plane.index_select(0, indexes) for plane in self.planes)
        if own.scales is None:
            return own.low.float()
        scheme, scales = self.scheme, own.scales[..., None, None]
        codes = own.low if scheme.bits == 8 else bit_fields(own.low, 4)
        if own.high is not None:
            codes = codes + 16 * bit_fields(own.high, scheme.bits - 4)
        codes = codes.unflatten(1, (-1, scheme.run, scheme.places)).transpose(2, 3).flatten()
        levels = codes.float().sub_(scheme.zero) if self.levels is None else self.levels.index_select(0, codes.int())
        if scheme is INT8:
            weights = levels.view(len(indexes), -1).mul_(own.scales)
        elif scheme is INT4:
            weights = levels.view(len(indexes), -1, 1, GROUP) * scales[:, 0::2] + scales[:, 1::2]
        else:
            groups = len(indexes), -1, scheme.size // scheme.group, 1
            if scales.dtype == torch.uint8:
                scales = (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32) / 2
            if own.factors is not None:
                scales = scales.float() * own.factors.view(groups)
            weights = levels.view(*groups[:3], scheme.group) * scales
            if own.minimum_scales is not None and own.minimums is not None:
                weights -= own.minimum_scales[..., None, None].float() * own.minimums.view(groups)
        return weights.flatten(1)[:, : self.columns].contiguous()


def _packed_bits(numbers: Tensor, bits: int) -> Tensor:
    """The inverse of `bit_fields`."""
    while bits < 8:
        numbers, bits = numbers[:, 0::2] | numbers[:, 1::2] << bits, 2 * bits
    return numbers
