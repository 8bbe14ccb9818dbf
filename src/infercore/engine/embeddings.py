"""What a stage reads of each token from embedding tables."""

from functools import partial
from typing import BinaryIO

import numpy as np

from infercore.contract import Array, Batch, Shard
from infercore.engine.store import Store
from infercore.models import FLOATS, BlockMatrix, Checkpoint
from infercore.models.names import TABLES
from infercore.models.tables import Table, block_table

_ROWS_AT_ONCE = 4096  # so that a large table is never in memory twice


class Embeddings:
    """Reads rows as they are needed, so they are exact and take no memory.

    A table in a block format is read where it lies. Any other is kept in `store`, as float32.
    """

    def __init__(self, checkpoint: Checkpoint, store: Store) -> None:
        self._spec = checkpoint.spec
        names = filter(self._spec.names.parts, TABLES)
        self._tables = {name: _table(checkpoint, name, store) for name in names}

    def of(self, batch: Batch) -> Array:
        """Return the first shard's residual stream, float32 `[T, H]`."""
        hidden = self._tables["embedding"].rows(batch.tokens)
        hidden *= self._spec.embedding_scale
        if "positions" in self._tables:
            positions = [row.start + i for row in batch.rows for i in range(row.length)]
            hidden += self._tables["positions"].rows(np.array(positions))
        if "token_types" in self._tables:
            hidden += self._tables["token_types"].rows(batch.token_types())
        return hidden

    def close(self) -> None:
        for table in self._tables.values():
            table.close()


class LayerInputs:
    """What a stage's layers read of each token, in a model with `layer_inputs`. Both tables stay on disk."""

    def __init__(self, checkpoint: Checkpoint, shard: Shard) -> None:
        self._embedding, self._inputs = map(checkpoint.weights.table, ("embedding", "layer_embedding"))
        self._size = checkpoint.spec.layers[0].input_size
        self._layers = slice(shard.start_layer, shard.end_layer + 1)

    def of(self, tokens: Array) -> tuple[Array, Array]:
        """Return the `e` and `t` of `LayerSpec`, as float32 `[T, H]` and `[the stage's layers, T, input_size]`."""
        rows = self._inputs.rows(tokens).reshape(len(tokens), -1, self._size)[:, self._layers]
        return self._embedding.rows(tokens), np.multiply(rows.swapaxes(0, 1), (self._size / 2) ** 0.5, order="C")

    def close(self) -> None:
        self._embedding.close()
        self._inputs.close()


def _table(checkpoint: Checkpoint, name: str, store: Store) -> Table:
    if checkpoint.weights.blocks(name):
        return checkpoint.weights.table(name)
    rows, columns = checkpoint.weights.shape(name)
    file_name, size = f"{name}.float32.bin", 4 * rows * columns
    if not store.has(file_name, size):  # a download should not hold the store's lock
        store.ensure(file_name, partial(_write, checkpoint.weights.read(name).weight), size)
    return block_table(BlockMatrix(FLOATS[0], columns, np.arange(rows), lambda: (store.folder / file_name, 0)))


def _write(table: Array, file: BinaryIO) -> None:
    for start in range(0, len(table), _ROWS_AT_ONCE):
        file.write(np.ascontiguousarray(table[start : start + _ROWS_AT_ONCE], np.float32).data)
