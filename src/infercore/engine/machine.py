"""What this machine can give a model. A container's limits count, where there are any."""

import ctypes
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from infercore.engine import cgroups, cores

_PROBE_BYTES = 256 * 2**20  # more than most caches, and less than most models
_PROBE_ROUNDS = 7


def default_threads() -> int:
    """One for each useful core that this process may use. Two on one core only compete for its memory reads."""
    return min([cores.useful_cores(), *cgroups.cpu_limits()])


def free_memory() -> int:
    """Bytes that this process can still take without swapping."""
    return min([psutil.virtual_memory().available, *cgroups.memory_left()])


def read_bandwidth(threads: int) -> float:
    """The bytes that this many threads read in a second, in the best round. Decoding is bound by that."""
    parts = np.ones((threads, max(min(_PROBE_BYTES, free_memory() // 4) // threads, 1)), np.uint8)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PROBE_ROUNDS):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return parts.nbytes / min(seconds)


def return_freed_memory() -> None:
    """glibc would otherwise keep the holes in its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cache_dir() -> Path:
    if chosen := os.environ.get("INFERCORE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "infercore")
