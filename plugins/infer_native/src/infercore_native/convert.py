"""Converts a checkpoint's weights, a matrix at a time."""

import ctypes
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import BinaryIO

import numpy as np

from infercore.contract import Array, EngineError
from infercore.engine import Store
from infercore.models import Affine, Checkpoint, level_outliers
from infercore_native.importance import input_importance
from infercore_native.layout import Entry, Part
from infercore_native.structures import FLOAT_BITS, GROUP, PANEL, TILE, Matrix, Norm, rounded_up

_ROWS_AT_ONCE = 8 * TILE
_NORMS_BEFORE = {  # the first that the layer has
    **dict.fromkeys(("qkv", "gate"), ("attention_norm",)),
    "query_up": ("query_norm",),
    "value_up": ("key_norm",),
    "mlp_in": ("experts_norm", "mlp_norm"),
    "shared_in": ("mlp_norm",),
    "head": ("final_norm",),
}


@dataclass(frozen=True)
class Converter:
    checkpoint: Checkpoint
    kernels: ctypes.CDLL
    block_kernels: Mapping[str, ctypes.CDLL]
    threads: int

    def ensure(self, part: Part, store: Store) -> None:
        if not store.has(part.file_name, part.size):
            read = (self.checkpoint.weights.read(name, part.layer, expert) for name, expert in part.entries)
            first = next(read)  # it may have to be downloaded, which should not hold the store's lock
            store.ensure(part.file_name, partial(self._write, part, chain([first], read)), part.size)

    def load(self, store: Store, part: Part, room: Array) -> None:
        """Read a part's file into `room`, and convert it again if it proves to be damaged."""
        if not store.read(part.file_name, room.data):
            self.ensure(part, store)
            if not store.read(part.file_name, room.data):
                raise EngineError(
                    f"{store.folder / part.file_name} does not read back as it was written. "
                    "Check that disk, or set INFERCORE_CACHE_DIR to a folder on another."
                )

    def _write(self, part: Part, tensors: Iterable[Affine], file: BinaryIO) -> None:
        gains: dict[str, Array] = {}
        layer, shift = None if part.layer is None else self.checkpoint.spec.layers[part.layer], None
        for ((name, _), entry), affine in zip(part.entries.items(), tensors, strict=True):
            if not entry.columns:
                gains[name] = affine.weight.astype(np.float32)
            if name == "final_norm" and part.entries.get(("head", None), entry).bits != FLOAT_BITS:
                affine, shift = level_outliers(affine)
            room = np.zeros(entry.end - entry.offset, np.uint8)
            gain = next((gains[norm] for norm in _NORMS_BEFORE.get(name, ()) if norm in gains), None)
            importance = input_importance(name, layer, affine.weight, gain) if entry.bits < 8 else None
            self.lay_out(affine, replace(entry, offset=0), room, importance, shift)
            file.write(room.data)

    def lay_out(
        self, affine: Affine, entry: Entry, room: Array, importance: Array | None = None, shift: Array | None = None
    ) -> None:
        """Write floats to the entry's place in `room`. `importance` weighs each input's error, under 8 bits."""
        put_bias(affine.bias, entry, room)
        if not entry.columns:
            vector = affine.weight.T.ravel()  # a convolution has all its channels for one tap, and then the next
            _put(vector, entry, room[entry.offset :])
            return
        order, described = row_order(entry, len(affine.weight)), entry.described(room.ctypes.data, {})

        def pack(start: int) -> None:
            rows = _arranged(affine.weight, order[start : start + _ROWS_AT_ONCE])
            self.pack(described, start, rows if shift is None else rows * shift, importance)

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(pack, range(0, entry.rows, _ROWS_AT_ONCE)))

    def pack(self, matrix: Matrix | Norm, start: int, rows: Array, importance: Array | None = None) -> None:
        """Quantise whole tiles of float32 `rows`, which begin at row `start`."""
        padded = np.zeros(rounded_up(rows.shape[1], GROUP), np.float32)
        padded[: rows.shape[1]] = 1 if importance is None else importance
        self.kernels.pack(matrix, start, start + len(rows), rows.ctypes.data, padded.ctypes.data)


def put_bias(bias: Array | None, entry: Entry, room: Array) -> None:
    if bias is not None:
        _put(bias, entry, room[entry.offset + entry.size :])


def _put(vector: Array, entry: Entry, room: Array) -> None:
    room[: 4 * entry.rows].view(np.float32)[:] = _arranged(vector, row_order(entry, len(vector)))


def row_order(entry: Entry, count: int) -> Array:
    """The row that goes to each place, or -1 for padding. A gate's panels alternate with those that it gates."""
    pieces = 2 if entry.is_gated else entry.heads
    order = np.full((pieces, entry.rows // pieces), -1)
    order[:, : count // pieces] = np.arange(count).reshape(pieces, -1)
    return (order.reshape(2, -1, PANEL).swapaxes(0, 1) if entry.is_gated else order).ravel()


def _arranged(values: Array, order: Array) -> Array:
    arranged = np.ascontiguousarray(values[order], np.float32)
    arranged[order < 0] = 0
    return arranged
