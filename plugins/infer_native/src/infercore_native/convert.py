"""Converts a checkpoint's weights, a matrix at a time."""

import ctypes
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import BinaryIO

import numpy as np

from infercore.contract import Array, EngineError
from infercore.engine import Store
from infercore.models import Affine, Checkpoint, level_outliers
from infercore_native.layout import Entry, Part
from infercore_native.structures import FLOAT_BITS, GROUP, PANEL, TILE, rounded_up

_ROWS_AT_ONCE = 8 * TILE
_NORM_BEFORE = {"qkv": "attention_norm", "gate": "attention_norm", "mlp_in": "mlp_norm", "shared_in": "mlp_norm"}


@dataclass(frozen=True)
class Converter:
    checkpoint: Checkpoint
    kernels: ctypes.CDLL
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
        shift = None
        for ((name, _), entry), affine in zip(part.entries.items(), tensors, strict=True):
            if name == "final_norm" and part.entries["head", None].bits != FLOAT_BITS:
                affine, shift = level_outliers(affine)
            if entry.columns:
                gain = gains.get(_NORM_BEFORE.get(name, ""))
                file.write(self._packed(affine.weight, entry, gain, shift).data)
            else:
                gains[name] = affine.weight.astype(np.float32)
                vector = affine.weight.T.ravel()  # a convolution has all its channels for one tap, and then the next
                file.write(_arranged(vector, _order(entry, len(vector))).data)
            if affine.bias is not None:
                file.write(_arranged(affine.bias, _order(entry, len(affine.bias))).data)

    def _packed(self, matrix: Array, entry: Entry, gain: Array | None, shift: Array | None) -> Array:
        # An input that its norm makes large magnifies its weights' errors.
        importance = np.zeros(rounded_up(entry.columns, GROUP), np.float32)
        importance[: entry.columns] = 1 if gain is None else gain**2 + np.mean(gain**2) / 4 + 1e-12

        order = _order(entry, len(matrix))
        described = entry.described((packed := np.zeros(entry.size, np.uint8)).ctypes.data)

        def pack(start: int) -> None:
            rows = _arranged(matrix, order[start : start + _ROWS_AT_ONCE])
            if shift is not None:
                rows *= shift
            self.kernels.pack(described, start, start + len(rows), rows.ctypes.data, importance.ctypes.data)

        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(pack, range(0, entry.rows, _ROWS_AT_ONCE)))
        return packed


def _order(entry: Entry, count: int) -> Array:
    """The row that goes to each place, or -1 for padding. A gate's panels alternate with those that it gates."""
    halves = 1 + entry.is_gated
    order = np.full((halves, entry.rows // halves), -1)
    order[:, : count // halves] = np.arange(count).reshape(halves, -1)
    return order.reshape(halves, -1, PANEL).swapaxes(0, 1).ravel()


def _arranged(values: Array, order: Array) -> Array:
    arranged = np.ascontiguousarray(values[order], np.float32)
    arranged[order < 0] = 0
    return arranged
