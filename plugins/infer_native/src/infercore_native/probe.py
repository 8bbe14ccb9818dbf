"""Times the kernels on made-up weights, so that a cluster can be planned before any are loaded."""

import ctypes
import statistics
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from infercore import EngineConfig
from infercore.models import BlockMatrix
from infercore_native import memory
from infercore_native.layout import Entry
from infercore_native.structures import ROOM_BYTES, ROOM_MULTIPLE, Matmul, rounded_up

_PROBE_BYTES = 256 * 2**20  # more than most caches, and less than most models
_FEWEST_WEIGHTS = 2**21  # in a matrix, so that Python's part of a call does not count
_ROUNDS = 80  # so that machines which are timed together overlap, however long each takes to get its memory
_MATMUL_SHARE = 0.9  # of a decoding pass's time, in a profile. Attention, norms and RoPE take the rest.
_HARMLESS = 0x31  # repeated, it is a normal number in every type of scale


def read_speed(
    kernels: ctypes.CDLL, block_kernels: Mapping[str, ctypes.CDLL], bits: int, config: EngineConfig, model_bytes: int
) -> float:
    """Return the bytes of weights that decoding reads in a second. They have a format of `block_kernels`, or `bits`."""
    assert config.checkpoint is not None
    columns = rounded_up(config.checkpoint.spec.hidden_size, ROOM_MULTIPLE)
    rows = rounded_up(max(2 * columns, _FEWEST_WEIGHTS // columns), ROOM_MULTIPLE)
    main = next((each for each in config.checkpoint.block_formats if each.name in block_kernels), None)
    source = BlockMatrix(main, columns, np.arange(rows), lambda: (Path(), 0)) if main else None
    entry = Entry(rows, columns, bits, 0, False, False, source)
    count = max(min(_PROBE_BYTES, model_bytes, config.free_memory // 4) // entry.size, 1)
    weights = memory.zeros(count * entry.size, huge=True)
    weights.fill(_HARMLESS)  # until they are written, all its pages are one
    x, y = np.ones(columns, np.float32), np.empty(rows, np.float32)
    rounded = memory.zeros(8 * columns // ROOM_MULTIPLE * ROOM_BYTES)
    matrices = (entry.described(weights.ctypes.data + index * entry.size, block_kernels) for index in range(count))
    matmuls = [
        Matmul(ctypes.pointer(each), x.ctypes.data, y.ctypes.data, 1, rows, rounded.ctypes.data) for each in matrices
    ]
    if not (pool := kernels.open_pool(config.threads)):
        raise MemoryError
    seconds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        for matmul in matmuls:
            kernels.multiply(pool, 1, matmul)
        seconds.append(time.perf_counter() - started)
    kernels.close_pool(pool)
    return _MATMUL_SHARE * len(weights) / statistics.median(seconds)
