"""The weights of quantised safetensors as `BlockMatrix`es, so that an engine computes on the checkpoint's own codes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from io import FileIO
from pathlib import Path

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.blocks import FLOATS, BlockFormat, BlockMatrix, row_indexes
from infercore.models.encodings import Encoding
from infercore.models.names import LARGE, Stored
from infercore.models.weights import DecoderWeights


@dataclass(frozen=True, eq=False)
class RepackedMatrix(BlockMatrix):
    """Its blocks are made as they are read. They round each scale to float16, which `floats` does not."""

    read_blocks: Callable[[Array], Array] = field(repr=False)
    read_floats: Callable[[Array], Array] = field(repr=False)

    def read(self, file: FileIO | None = None, start: int = 0) -> Array:
        return self.read_blocks(self.rows)

    def floats(self) -> Array:
        return self.read_floats(self.rows)


class RepackedWeights(DecoderWeights):
    """No weights are fetched to learn a format. Without even a header, as on a new node, it is estimated."""

    def blocks(self, name: str, layer: int | None = None, expert: int | None = None) -> list[BlockMatrix]:
        columns, parts = self.shape(name, layer)[-1], self._parts(name, layer, expert)
        return [
            self._matrix(part, (rows, columns), expert, is_large=name in LARGE)
            for part, rows in zip(parts, self._rows_of(name, layer, parts), strict=True)
        ]

    def _chosen(self, part: Stored, layer: int | None, expert: int | None) -> Stored:
        return super()._chosen(part, layer, expert) if self._reader.is_listed() else part.at(layer, expert)

    def _matrix(self, part: Stored, shape: tuple[int, int], expert: int | None, *, is_large: bool) -> BlockMatrix:
        locate = partial(self._locate, part)
        if part.transposed_heads:  # its rows cut across the stored ones
            floats = partial(self._of_whole, part, shape, expert)
            return RepackedMatrix(FLOATS[0], shape[1], row_indexes(shape[0]), locate, as_bytes(floats), floats)
        block_format = self._format(part, shape, expert, is_large)
        encoding = partial(self._encoding, part, shape, expert)
        blocks, floats = partial(_blocks, encoding, block_format, part.name), partial(_floats, encoding)
        return RepackedMatrix(block_format, shape[1], row_indexes(part.order or shape[0]), locate, blocks, floats)

    def _format(self, part: Stored, shape: tuple[int, int], expert: int | None, is_large: bool) -> BlockFormat:
        names = self._spec.names.stored(part, self._reader) if self._reader.is_listed() else {}
        tensors = {role: tensor for role, name in names.items() if (tensor := self._reader.peek(name))}
        if not names or len(tensors) < len(names):
            return (is_large and self._scheme.likely_format(part.name)) or FLOATS[0]
        own = self._encoded(tensors, part, shape, expert).format
        return own if own.size == 1 or own in self._scheme.formats else FLOATS[0]

    def _locate(self, part: Stored) -> tuple[Path, int]:
        tensor, *_ = self._tensors_of(part).values()
        return tensor.path, tensor.start

    def _of_whole(self, part: Stored, shape: tuple[int, int], expert: int | None, rows: Array) -> Array:
        return self._matrix_floats(part, shape, expert)[rows]


def _floats(encoding: Callable[[], Encoding], rows: Array) -> Array:
    return encoding().floats(rows)


def as_bytes(floats: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda rows: np.ascontiguousarray(floats(rows), np.float32).view(np.uint8)


def _blocks(encoding: Callable[[], Encoding], block_format: BlockFormat, name: str, rows: Array) -> Array:
    if (opened := encoding()).format == block_format:
        return opened.blocks(rows)
    if block_format != FLOATS[0]:
        raise ModelError(f"{name} is not {block_format.name}, as config.json implied before it was fetched. Try again.")
    return as_bytes(opened.floats)(rows)
