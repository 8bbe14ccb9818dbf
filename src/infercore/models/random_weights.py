"""Made-up weights, for timing a shape without its checkpoint."""

import math
import zlib
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from infercore.contract import Array
from infercore.models.blocks import FLOATS, BlockFormat, BlockMatrix, row_indexes
from infercore.models.ggml import BLOCK, MXFP4, Q5_0, Q8_0, joined
from infercore.models.names import LARGE, Stored
from infercore.models.repacked import RepackedMatrix
from infercore.models.tables import Table
from infercore.models.weights import Affine, DecoderWeights

_POOL_SIZE, _POOL_BLOCKS = 1_000_003, 32_003  # primes, so that no two rows of a matrix are alike
_DEVIATION = 0.02
_F16 = FLOATS[1]
_FP4_EXPONENT = 120  # which gives about that deviation


class RandomWeights(DecoderWeights):
    """Float16, or blocks where the config has them, and the same at every start.

    Matrices repeat one pool of numbers, since drawing billions is slow.
    """

    def read(self, name: str, layer: int | None = None, expert: int | None = None) -> Affine:
        shape = self.shape(name, layer)
        weight = self._matrix(name, layer, expert).floats().reshape(shape) if shape[1:] else np.ones(shape, np.float16)
        return Affine(weight, self.bias(name, layer, expert))

    def read_rows(self, name: str, layer: int | None, expert: int | None, rows: Array) -> Array:
        return self._matrix(name, layer, expert)[rows].floats()

    def blocks(self, name: str, layer: int | None = None, expert: int | None = None) -> list[BlockMatrix]:
        return [self._matrix(name, layer, expert)] if self._scheme.formats else []

    def bias(self, name: str, layer: int | None = None, expert: int | None = None) -> Array | None:
        return np.zeros(self.shape(name, layer)[:1], np.float16) if self._parts(name, layer, expert)[0].bias else None

    def read_packed(self, name: str, layer: int | None = None, expert: int | None = None) -> None:
        return None

    def table(self, name: str) -> Table:
        return _RandomTable(self._matrix(name, None, None))

    def _chosen(self, part: Stored, layer: int | None, expert: int | None) -> Stored:
        return part.at(layer, expert)

    def _matrix(self, name: str, layer: int | None, expert: int | None) -> BlockMatrix:
        part, (rows, *rest) = self._parts(name, layer, expert)[0], self.shape(name, layer)
        columns, shift = math.prod(rest), zlib.crc32(part.name.encode()) + (expert or 0) * part.stacked
        is_packed = self._scheme.formats and name in LARGE and columns % BLOCK == 0
        block_format = (self._scheme.likely_format(part.name) if is_packed else None) or _F16
        read = partial(_rows, block_format, columns // block_format.size, shift)

        def floats(rows: Array) -> Array:
            return block_format.decode(read(rows).reshape(-1, block_format.block_bytes)).reshape(len(rows), columns)

        return RepackedMatrix(block_format, columns, row_indexes(rows), lambda: (Path(), 0), read, floats)


@dataclass(frozen=True)
class _RandomTable:
    matrix: BlockMatrix

    def rows(self, indexes: Array) -> Array:
        return np.asarray(self.matrix[indexes].floats(), np.float32)

    def close(self) -> None:
        pass


def _rows(block_format: BlockFormat, width: int, shift: int, rows: Array) -> Array:
    """Each is the next `width` blocks of the pool, which goes round."""
    pool = _pool(block_format)
    places = (rows.astype(np.int64) * width - shift) % (len(pool) // 2)
    runs = np.lib.stride_tricks.sliding_window_view(pool.ravel(), width * block_format.block_bytes)
    chosen: Array = runs[places * block_format.block_bytes]
    return chosen


@cache
def _pool(block_format: BlockFormat) -> Array:
    """Return uint8 `[blocks, block_bytes]`, twice over."""
    random = np.random.default_rng(0)
    if block_format == _F16:
        blocks = random.normal(0, _DEVIATION, (_POOL_SIZE, 1)).astype("<f2").view(np.uint8)
    else:
        levels = {Q5_0: 32, Q8_0: 256}.get(block_format, 16)
        scale = np.uint8(_FP4_EXPONENT) if block_format == MXFP4 else np.float16(_DEVIATION * 12**0.5 / levels)
        codes = random.integers(1, levels, (_POOL_BLOCKS, BLOCK), np.uint8)
        blocks = joined(block_format, codes, np.full((_POOL_BLOCKS, 1), scale))
    return np.concatenate([blocks, blocks])
