"""Embedding tables that stay on disk."""

import os
from io import FileIO
from typing import Protocol

import numpy as np

from infercore.contract import Array, EngineError
from infercore.models.blocks import BlockMatrix

_SAMPLED_ROWS = 16


class Table(Protocol):
    def rows(self, indexes: Array) -> Array:
        """Return a new float32 `[len(indexes), columns]`."""

    def close(self) -> None: ...


class BlockTable:
    """Its file stays open, so it may be moved or deleted meanwhile. If its time changes, some rows are checked."""

    def __init__(self, matrix: BlockMatrix) -> None:
        path, self._start = matrix.locate()
        self._matrix, self._file = matrix, FileIO(path)
        self._written, self._sample = os.fstat(self._file.fileno()).st_mtime_ns, self._read_sample()

    def rows(self, indexes: Array) -> Array:
        if len(unknown := indexes[(indexes < 0) | (indexes >= len(self._matrix))]):
            raise EngineError(f"The model has no embedding for {unknown[0]}.")
        if (written := os.fstat(self._file.fileno()).st_mtime_ns) != self._written:
            if self._read_sample() != self._sample:
                raise EngineError(f"{self._file.name} has changed since the model was loaded. Start again.")
            self._written = written
        return np.asarray(self._matrix.decoded(self._matrix[indexes].read(self._file, self._start)), np.float32)

    def close(self) -> None:
        self._file.close()

    def _read_sample(self) -> bytes:
        return self._matrix[:: -(-len(self._matrix) // _SAMPLED_ROWS)].read(self._file, self._start).tobytes()
