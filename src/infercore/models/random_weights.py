"""Made-up weights, for timing a shape without its checkpoint."""

import math
import zlib
from functools import cached_property

import numpy as np

from infercore.contract import Array
from infercore.models.names import Stored
from infercore.models.weights import Affine, DecoderWeights

_POOL_SIZE = 1_000_003  # a prime, so that no two rows of a matrix are alike
_DEVIATION = 0.02


class RandomWeights(DecoderWeights):
    """Float16, and the same at every start. Matrices repeat one pool of numbers, since drawing billions is slow."""

    @cached_property
    def _pool(self) -> Array:
        return np.random.default_rng(0).normal(0, _DEVIATION, _POOL_SIZE).astype(np.float16)

    def read_packed(self, name: str, layer: int | None = None) -> None:
        return None

    def _fused(self, name: str, layer: int) -> None:
        return None

    def _read(self, parts: list[Stored], shape: tuple[int, ...]) -> Affine:
        pool = np.roll(self._pool, zlib.crc32(parts[0].name.encode()) % _POOL_SIZE)
        weight = np.resize(pool[: math.prod(shape)], shape) if len(shape) > 1 else np.ones(shape, np.float16)
        return Affine(weight, np.zeros(shape[:1], np.float16) if parts[0].bias else None)
