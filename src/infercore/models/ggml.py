"""The block formats of GGML that have one scale for each 32 weights, into which quantised safetensors are repacked."""

from collections.abc import Callable

import numpy as np

from infercore.contract import Array
from infercore.models.blocks import BlockFormat, Codes

BLOCK = 32

_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def _nibbles(blocks: Array) -> Array:
    """A block's last 16 bytes have its first 16 codes in their low halves, and the rest in their high halves."""
    return np.concatenate([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], axis=1)


def _centred(blocks: Array, codes: Array, bits: int) -> Codes:
    scales = np.ascontiguousarray(blocks[:, :2]).view("<f2").astype(np.float32)
    return Codes(codes, scales, scales * -(2 ** (bits - 1)), bits)


def _q5_0(blocks: Array) -> Codes:
    return _centred(blocks, _nibbles(blocks) | np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little") << 4, 5)


def _mxfp4(blocks: Array) -> Codes:
    scales = np.ldexp(np.float32(1), blocks[:, :1].astype(np.int32) - 128)  # halved, since the levels are doubled
    return Codes(_nibbles(blocks), scales, np.zeros_like(scales), 4, _DOUBLED_FP4)


def _format(name: str, block_bytes: int, split: Callable[[Array], Codes]) -> BlockFormat:
    return BlockFormat(name, BLOCK, block_bytes, lambda blocks: split(blocks).floats(), split)


Q4_0 = _format("Q4_0", 18, lambda blocks: _centred(blocks, _nibbles(blocks), 4))
Q5_0 = _format("Q5_0", 22, _q5_0)
Q8_0 = _format("Q8_0", 34, lambda blocks: _centred(blocks, blocks[:, 2:] ^ 128, 8))
MXFP4 = _format("MXFP4", 17, _mxfp4)
SCALED_BLOCKS = (Q4_0, Q5_0, Q8_0, MXFP4)
"""Those that the core decodes itself."""


def integer_format(bits: int, is_symmetric: bool) -> BlockFormat | None:
    """Return the one that holds such codes exactly. Less its zero point, a code of four bits needs five."""
    return {(4, True): Q4_0, (4, False): Q5_0, (8, True): Q8_0}.get((bits, is_symmetric))


def joined(block_format: BlockFormat, codes: Array, scales: Array) -> Array:
    """The reverse of `split`. It takes uint8 `[rows, columns]`, and `[rows, blocks]` in the format's own type."""
    codes = np.ascontiguousarray(codes).reshape(-1, BLOCK)
    blocks = np.empty((len(codes), block_format.block_bytes), np.uint8)
    blocks[:, : scales.itemsize].view(scales.dtype)[:, 0] = scales.ravel()
    if block_format == Q8_0:
        blocks[:, 2:] = codes ^ 128
        return blocks.reshape(len(scales), -1)
    words = codes.view("<u8")
    if block_format == Q5_0:
        blocks[:, 2:6].view("<u4")[:, 0] = np.packbits(codes & 16, bitorder="little").view("<u4")
        words = words & _LOW_NIBBLES
    for half in (0, 1):
        blocks[:, -16:].view("<u8")[:, half] = words[:, half] | words[:, half + 2] << np.uint64(4)
    return blocks.reshape(len(scales), -1)
