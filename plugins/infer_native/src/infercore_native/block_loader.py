"""Reads a quantised checkpoint straight into memory, at every start. Nothing is kept on disk."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref
from functools import partial

import numpy as np

from infercore.contract import Array
from infercore_native.convert import Converter, put_bias, row_order
from infercore_native.layout import Entry, Part
from infercore_native.structures import TILE, rounded_up

_BYTES_AT_ONCE = 3 << 20  # they are laid out while they are still in the CPU's cache


def load_blocks(converter: Converter, part: Part, room: Array) -> None:
    with ThreadPoolExecutor(converter.threads) as pool:
        for copying in [pool.submit(copy) for copy in _copies(converter, part, room)]:
            copying.result()


def _copies(converter: Converter, part: Part, room: Array) -> Iterator[Callable[[], None]]:
    """Lay out what is small, and yield the rest as work for any thread."""
    weights = converter.checkpoint.weights
    for (name, expert), whole in part.entries.items():
        if whole.source is None:
            converter.lay_out(weights.read(name, part.layer, expert), whole, room)
            continue
        bias = weights.bias(name, part.layer, expert)
        for entry in whole.parts():
            assert entry.source is not None
            entry.source.locate()  # it may download or check the file, which threads would each do at once
            if bias is not None:
                own, bias = np.split(bias, [len(entry.source)])
                put_bias(own, entry, room)
            step = rounded_up(-(-_BYTES_AT_ONCE // entry.source.row_bytes), TILE)
            order = np.maximum.accumulate(row_order(entry, len(entry.source)))  # padding repeats the row before it
            for start in range(0, entry.rows, step):
                yield partial(_copy, converter, entry, room, start, order[start : start + step])


def _copy(converter: Converter, entry: Entry, room: Array, start: int, order: Array) -> None:
    assert entry.source is not None
    source, matrix = entry.source[order], entry.described(room.ctypes.data, converter.block_kernels)
    rows = source.read() if entry.format else np.ascontiguousarray(source.floats(), np.float32)
    if entry.format:
        converter.block_kernels[entry.format].pack_blocks(byref(matrix), start, start + len(rows), rows.ctypes)
    else:
        converter.pack(matrix, start, rows)
