"""The weights of one member of a group. No more than a few rows of a matrix are ever in memory whole."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from infercore.contract import Array
from infercore.models.blocks import FLOATS, BlockMatrix, rows_by_part
from infercore.models.names import LARGE, OF_A_LAYER
from infercore.models.repacked import RepackedMatrix, as_bytes
from infercore.models.slices import Slicer, slice_of
from infercore.models.spec import DecoderSpec
from infercore.models.tables import Table
from infercore.models.weights import Affine, DecoderWeights

_WEIGHTS_AT_ONCE = 1 << 22


class SlicedWeights(DecoderWeights):
    """`spec` is the member's own. Of a bias that follows a sum over the members, all but the leader have zeros."""

    def __init__(self, whole: DecoderWeights, spec: DecoderSpec, slicer: Slicer) -> None:
        super().__init__(spec, whole._reader)
        self._whole, self._rank = whole, slicer.rank
        self._layers = [slice_of(layer, slicer) for layer in whole._spec.layers]

    def shape(self, name: str, layer: int | None = None) -> tuple[int, ...]:
        rows, *rest = super().shape(name, layer)
        return len(self._spec.head_rows[self._rank]) if name == "head" else rows, *rest

    def read(self, name: str, layer: int | None = None, expert: int | None = None) -> Affine:
        if (cut := self._cut(name, layer)) is None:
            return self._whole.read(name, layer, expert)
        (rows, columns), whole = cut, self._whole
        if name not in (*LARGE, "head") or any(part.transposed_heads for part in whole._parts(name, layer, expert)):
            return Affine(whole.read(name, layer, expert).weight[rows], self.bias(name, layer, expert))
        read = partial(whole.read_rows, name, layer, expert)
        return Affine(_narrowed(read, whole.shape(name, layer)[1], columns, rows), self.bias(name, layer, expert))

    def blocks(self, name: str, layer: int | None = None, expert: int | None = None) -> list[BlockMatrix]:
        parts = self._whole.blocks(name, layer, expert)
        if (cut := self._cut(name, layer)) is None:
            return parts
        rows, columns = cut
        parts = [part[own] for part, own in zip(parts, rows_by_part(rows, map(len, parts)), strict=True) if len(own)]
        return parts if columns is None else [_with_columns(part, columns) for part in parts]

    def bias(self, name: str, layer: int | None = None, expert: int | None = None) -> Array | None:
        bias = self._whole.bias(name, layer, expert)
        if bias is None or (cut := self._cut(name, layer)) is None:
            return bias
        return np.zeros_like(bias) if self._rank and cut[1] is not None else bias[cut[0]]

    def table(self, name: str) -> Table:
        return self._whole.table(name)

    def read_packed(self, name: str, layer: int | None = None, expert: int | None = None) -> None:
        return None

    def _cut(self, name: str, layer: int | None) -> tuple[Array, Array | None] | None:
        """Return its rows, and its columns unless it has all. None is the whole weight."""
        if name not in OF_A_LAYER:
            return (np.array(self._spec.head_rows[self._rank]), None) if name == "head" else None
        own = self._layers[layer or 0]
        if name in own.columns:
            return np.arange(self._spec.hidden_size), own.columns[name]
        return (own.rows[name], None) if name in own.rows else None


def _narrowed(read: Callable[[Array], Array], width: int, columns: Array | None, rows: Array) -> Array:
    step, kept = max(_WEIGHTS_AT_ONCE // width, 1), None
    for start in range(0, len(rows), step):
        piece = read(rows[start : start + step])
        piece = piece if columns is None else piece.take(columns, 1)
        if kept is None:
            kept = np.empty((len(rows), piece.shape[1]), piece.dtype)
        elif piece.dtype != kept.dtype:  # only some of its parts are quantised
            kept = kept.astype(np.float32, copy=False)
        kept[start : start + step] = piece
    assert kept is not None
    return kept


def _with_columns(matrix: BlockMatrix, columns: Array) -> BlockMatrix:
    """It keeps its format, unless the cut goes through a block."""
    size = matrix.format.size
    floats = partial(_narrowed, lambda rows: replace(matrix, rows=rows).floats(), matrix.columns, columns)
    if len(blocks := np.unique(columns // size)) * size != len(columns):
        return RepackedMatrix(FLOATS[0], len(columns), matrix.rows, matrix.locate, as_bytes(floats), floats)

    def read(rows: Array) -> Array:
        stored = replace(matrix, rows=rows).read().reshape(len(rows), -1, matrix.format.block_bytes)
        return stored.take(blocks, 1).reshape(len(rows), -1)

    return RepackedMatrix(matrix.format, len(columns), matrix.rows, matrix.locate, read, floats)
