"""Embedding tables that stay on disk."""

from pathlib import Path

import numpy as np

from infercore import EngineError
from infercore.contract import Array


class Table:
    """Reads float32 rows as they are needed. They are exact at every precision, and take no memory of ours."""

    def __init__(self, path: Path, width: int) -> None:
        self._file = path.open("rb", buffering=0)
        self._width = width

    def rows(self, indexes: list[int]) -> Array:
        """Return float32 `[len(indexes), width]`."""
        rows = np.empty((len(indexes), self._width), np.float32)
        for row, index in zip(rows, indexes, strict=True):
            self._file.seek(max(index, 0) * row.nbytes)
            if index < 0 or self._file.readinto(row.data) != row.nbytes:
                raise EngineError(f"The model has no embedding for {index}.")
        return rows

    def close(self) -> None:
        self._file.close()
