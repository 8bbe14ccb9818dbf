"""GGML's block formats. Each splitter takes uint8 `[blocks, bytes]`, and returns a row of `Codes` for each block."""

from collections.abc import Callable
from functools import partial

import numpy as np

from infercore.contract import Array
from infercore.models import FLOATS, SCALED_BLOCKS, BlockFormat, Codes

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2").astype(np.float32)


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds `run` numbers in its lowest `bits` bits, the next `run` above those, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & np.uint8(2**bits - 1)
    return fields.reshape(len(packed), -1)


def _centred(codes: Array, scales: Array, bits: int) -> Codes:
    return Codes(codes, scales, scales * -(2 ** (bits - 1)), bits)


def _levelled(codes: Array, scales: Array, levels: tuple[int, ...]) -> Codes:
    return Codes(codes, scales, np.zeros_like(scales), 4, levels)


def _with_minimums(blocks: Array, codes: Array, bits: int) -> Codes:
    """Eight scales and eight minimums of six bits. The last four of each keep their top two bits in the first four."""
    first, rest = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    both = np.concatenate([(first & 63).reshape(-1, 2, 4), (rest | first >> 6 << 4).reshape(-1, 2, 4)], axis=2)
    return Codes(codes, _half(blocks, 0) * both[:, 0], -_half(blocks, 2) * both[:, 1], bits)


def _q4_k(blocks: Array) -> Codes:
    return _with_minimums(blocks, _fields(blocks[:, 16:], 4, 32), 4)


def _q5_k(blocks: Array) -> Codes:
    return _with_minimums(blocks, _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4, 5)


def _q6_k(blocks: Array) -> Codes:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return _centred(codes, _half(blocks, 208) * blocks[:, 192:208].view(np.int8), 6)


def _iq4_nl(blocks: Array) -> Codes:
    return _levelled(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0), _IQ4_LEVELS)


def _iq4_xs(blocks: Array) -> Codes:
    scales = (_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4).view(np.int8) - 32
    return _levelled(_fields(blocks[:, 8:], 4, 16), _half(blocks, 0) * scales, _IQ4_LEVELS)


def _common(name: str, size: int, block_bytes: int, split: Callable[[Array], Codes]) -> BlockFormat:
    return BlockFormat(name, size, block_bytes, lambda blocks: split(blocks).floats(), split)


def _rare(name: str, size: int, block_bytes: int) -> BlockFormat:
    return BlockFormat(name, size, block_bytes, partial(_by_package, name))


def _by_package(name: str, blocks: Array) -> Array:
    import gguf  # it is slow to import, and most files do not need it

    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


BY_NUMBER = {
    **dict(zip((0, 1, 30), FLOATS, strict=True)),
    **dict(zip((2, 6, 8, 39), SCALED_BLOCKS, strict=True)),
    12: _common("Q4_K", 256, 144, _q4_k),
    13: _common("Q5_K", 256, 176, _q5_k),
    14: _common("Q6_K", 256, 210, _q6_k),
    20: _common("IQ4_NL", 32, 18, _iq4_nl),
    23: _common("IQ4_XS", 256, 136, _iq4_xs),
    3: _rare("Q4_1", 32, 20),
    7: _rare("Q5_1", 32, 24),
    10: _rare("Q2_K", 256, 84),
    11: _rare("Q3_K", 256, 110),
    16: _rare("IQ2_XXS", 256, 66),
    17: _rare("IQ2_XS", 256, 74),
    18: _rare("IQ3_XXS", 256, 98),
    19: _rare("IQ1_S", 256, 50),
    21: _rare("IQ3_S", 256, 110),
    22: _rare("IQ2_S", 256, 82),
    29: _rare("IQ1_M", 256, 56),
    34: _rare("TQ1_0", 256, 54),
    35: _rare("TQ2_0", 256, 66),
    40: _rare("NVFP4", 64, 36),
}
"""By the number that a file has for it."""

QUANTISED = tuple(each for each in BY_NUMBER.values() if each.size > 1)
