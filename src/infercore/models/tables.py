"""Embedding tables that stay on disk."""

import os
from collections.abc import Callable, Collection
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


class FileTable:
    """Its files stay open, so they may be moved or deleted meanwhile. If a time changes, some rows are checked."""

    def __init__(self, files: Collection[FileIO], count: int, read: Callable[[Array], Array]) -> None:
        self._files, self._count, self._read = files, count, read
        self._written, self._sample = self._times(), self._read_sample()

    def rows(self, indexes: Array) -> Array:
        if len(unknown := indexes[(indexes < 0) | (indexes >= self._count)]):
            raise EngineError(f"The model has no embedding for {unknown[0]}.")
        if changed := (written := self._times()).items() - self._written.items():
            if self._read_sample() != self._sample:
                raise EngineError(f"{min(changed)[0]} has changed since the model was loaded. Start again.")
            self._written = written
        return np.asarray(self._read(indexes), np.float32)

    def close(self) -> None:
        for file in self._files:
            file.close()

    def _times(self) -> dict[str, int]:
        return {str(file.name): os.fstat(file.fileno()).st_mtime_ns for file in self._files}

    def _read_sample(self) -> bytes:
        return self._read(np.arange(0, self._count, -(-self._count // _SAMPLED_ROWS))).tobytes()


def block_table(matrix: BlockMatrix) -> Table:
    """Open a matrix that lies in a file as its block format has it."""
    path, start = matrix.locate()
    file = FileIO(path)
    return FileTable([file], len(matrix), lambda rows: matrix.decoded(matrix[rows].read(file, start)))
