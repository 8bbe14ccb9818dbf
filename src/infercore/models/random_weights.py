"""Made-up weights, for timing a shape without its checkpoint."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from infercore.contract import Array
from infercore.models.names import Stored
from infercore.models.tables import Table
from infercore.models.weights import Affine, DecoderWeights

_POOL_SIZE = 1_000_003  # a prime, so that no two rows of a matrix are alike
_DEVIATION = 0.02


class RandomWeights(DecoderWeights):
    """Float16, and the same at every start. Matrices repeat one pool of numbers, since drawing billions is slow."""

    @cached_property
    def _pool(self) -> Array:
        return np.random.default_rng(0).normal(0, _DEVIATION, _POOL_SIZE).astype(np.float16)

    def read_packed(self, name: str, layer: int | None = None, expert: int | None = None) -> None:
        return None

    def table(self, name: str) -> Table:
        return _RandomTable(self._pool, self.shape(name)[1])

    def _chosen(self, part: Stored, layer: int | None, expert: int | None) -> Stored:
        return part.at(layer, expert)

    def read(self, name: str, layer: int | None = None, expert: int | None = None) -> Affine:
        part, shape = self._parts(name, layer, expert)[0], self.shape(name, layer)
        pool = np.roll(self._pool, (zlib.crc32(part.name.encode()) + (expert or 0) * part.stacked) % _POOL_SIZE)
        weight = np.resize(pool[: math.prod(shape)], shape) if len(shape) > 1 else np.ones(shape, np.float16)
        return Affine(weight, self.bias(name, layer, expert))

    def bias(self, name: str, layer: int | None = None, expert: int | None = None) -> Array | None:
        return np.zeros(self.shape(name, layer)[:1], np.float16) if self._parts(name, layer, expert)[0].bias else None


@dataclass(frozen=True, eq=False)
class _RandomTable:
    pool: Array
    columns: int

    def rows(self, indexes: Array) -> Array:
        places = indexes.astype(np.int64)[:, None] * self.columns + np.arange(self.columns)
        return np.asarray(self.pool[places % _POOL_SIZE], np.float32)

    def close(self) -> None:
        pass
