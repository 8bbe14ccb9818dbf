"""GGML's common block formats, each taken apart on the device into the same few fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Fields(NamedTuple):
    """A weight is `level * scale * factor - minimum_scale * minimum`. A format lacks those that are None.

    Attributes:
        codes: uint8, for each weight.
        scales: float16, for each block, as are `minimum_scales`. MXFP4's are uint8, and stand for `2 ** (scale - 128)`.
        factors: int8, for each group of a block, as are `minimums`.
    """

    codes: Tensor
    scales: Tensor
    factors: Tensor | None = None
    minimum_scales: Tensor | None = None
    minimums: Tensor | None = None


@dataclass(frozen=True)
class Scheme:
    """One format, whose blocks of `size` weights have groups of `group`.

    Attributes:
        scale_bytes: What a block's fields take, but for its codes.
        split: Takes the file's uint8 `[blocks, bytes]`, and gives each field a row for each block.
        zero: A code's level is that much less than the code, unless `levels` lists them.
    """

    bits: int
    size: int
    group: int
    scale_bytes: int
    split: Callable[[Tensor], Fields] | None = None
    zero: int = 0
    levels: tuple[int, ...] = ()

    @property
    def weight_size(self) -> float:
        return self.bits / 8 + self.scale_bytes / self.size

    @property
    def places(self) -> int:
        """How many weights share a 16-bit word of their lowest bits, on the device."""
        return {0: 1, 8: 2}.get(self.bits, 4)

    @property
    def run(self) -> int:
        """How many words have neighbouring weights at each place: sixteen bytes of inputs, within one group."""
        return 4 if self.group == 16 else 8


def bit_fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """Cut rows of bytes into numbers: the lowest `bits` of each byte in a `run`, then the next `bits`, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    numbers: Tensor = data.reshape(len(data), -1, 1, run) >> shifts[:, None] & 2**bits - 1
    return numbers.flatten(1)


def _float16(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].view(torch.float16)


def _four_bits(blocks: Tensor) -> Fields:
    return Fields(bit_fields(blocks[:, 2:], 4, 16), _float16(blocks, 0))


def _q5_0(blocks: Tensor) -> Fields:
    return Fields(bit_fields(blocks[:, 6:], 4, 16) + 16 * bit_fields(blocks[:, 2:6], 1), _float16(blocks, 0))


def _q8_0(blocks: Tensor) -> Fields:
    return Fields(blocks[:, 2:] ^ 128, _float16(blocks, 0))


def _q4_k(blocks: Tensor) -> Fields:
    """Twelve bytes hold sixteen numbers of six bits. Those of the last four groups are in two pieces."""
    early = blocks[:, 4:12].unflatten(1, (2, 4))
    late = bit_fields(blocks[:, 12:16], 4, 4).unflatten(1, (2, 4)) + 16 * (early >> 6)
    factors, minimums = torch.cat((early & 63, late), 2).view(torch.int8).unbind(1)
    return Fields(bit_fields(blocks[:, -128:], 4, 32), _float16(blocks, 0), factors, _float16(blocks, 2), minimums)


def _q5_k(blocks: Tensor) -> Fields:
    fields = _q4_k(blocks)
    return fields._replace(codes=fields.codes + 16 * bit_fields(blocks[:, 16:48], 1, 32))


def _q6_k(blocks: Tensor) -> Fields:
    codes = bit_fields(blocks[:, :128], 4, 64) + 16 * bit_fields(blocks[:, 128:192], 2, 32)
    return Fields(codes, _float16(blocks, 208), blocks[:, 192:208].view(torch.int8))


def _iq4_xs(blocks: Tensor) -> Fields:
    factors = bit_fields(blocks[:, 4:8], 4) + 16 * bit_fields(blocks[:, 2:4], 2)
    return Fields(bit_fields(blocks[:, 8:], 4, 16), _float16(blocks, 0), factors.view(torch.int8) - 32)


def _mxfp4(blocks: Tensor) -> Fields:
    return Fields(bit_fields(blocks[:, 1:], 4, 16), blocks[:, :1])


SCHEMES = {
    "Q4_0": Scheme(4, 32, 32, 2, _four_bits, zero=8),
    "Q5_0": Scheme(5, 32, 32, 2, _q5_0, zero=16),
    "Q8_0": Scheme(8, 32, 32, 2, _q8_0, zero=128),
    "Q4_K": Scheme(4, 256, 32, 20, _q4_k),
    "Q5_K": Scheme(5, 256, 32, 20, _q5_k),
    "Q6_K": Scheme(6, 256, 16, 18, _q6_k, zero=32),
    "IQ4_NL": Scheme(4, 32, 32, 2, _four_bits, levels=_IQ4),
    "IQ4_XS": Scheme(4, 256, 32, 10, _iq4_xs, levels=_IQ4),
    "MXFP4": Scheme(4, 32, 32, 1, _mxfp4, levels=_DOUBLED_FP4),
}
