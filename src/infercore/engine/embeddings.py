"""Embedding tables that stay on disk."""

from functools import partial
from io import FileIO
from typing import BinaryIO

import numpy as np

from infercore.contract import Array, Batch, EngineError
from infercore.engine.store import Store
from infercore.models import Checkpoint

_ROWS_AT_ONCE = 4096  # so that a large table is never in memory twice


class Embeddings:
    """Keeps the tables in `store` as float32, and reads rows as they are needed. They are exact, and take no memory."""

    def __init__(self, checkpoint: Checkpoint, store: Store) -> None:
        self._spec = spec = checkpoint.spec
        paths = {}
        for name in filter(spec.names.parts, ("embedding", "positions")):
            file_name, size = f"{name}.float32.bin", 4 * checkpoint.weights.shape(name)[0] * spec.hidden_size
            if not store.has(file_name, size):  # a download should not hold the store's lock
                store.ensure(file_name, partial(_write, checkpoint.weights.read(name).weight), size)
            paths[name] = store.folder / file_name
        self._files = {name: FileIO(path) for name, path in paths.items()}

    def of(self, batch: Batch) -> Array:
        """Return the first shard's residual stream, float32 `[T, H]`."""
        hidden = self._rows("embedding", batch.tokens.tolist())
        hidden *= self._spec.embedding_scale
        if "positions" in self._files:
            hidden += self._rows("positions", [row.start + i for row in batch.rows for i in range(row.length)])
        return hidden

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _rows(self, name: str, indexes: list[int]) -> Array:
        file, rows = self._files[name], np.empty((len(indexes), self._spec.hidden_size), np.float32)
        for row, index in zip(rows, indexes, strict=True):
            file.seek(max(index, 0) * row.nbytes)
            if index < 0 or file.readinto(row.data) != row.nbytes:
                raise EngineError(f"The model has no embedding for {index}.")
        return rows


def _write(table: Array, file: BinaryIO) -> None:
    for start in range(0, len(table), _ROWS_AT_ONCE):
        file.write(np.ascontiguousarray(table[start : start + _ROWS_AT_ONCE], np.float32).data)
