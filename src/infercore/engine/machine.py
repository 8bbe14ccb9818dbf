"""What this machine can give a model. A container's limits count, where there are any."""

import ctypes
import math
import os
import platform
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

_CGROUP = Path("/sys/fs/cgroup")
_PROBE_BYTES = 256 * 2**20  # more than most caches, and less than most models
_PROBE_ROUNDS = 7


def default_threads() -> int:
    """One for each physical core that this process may use. Two on one core only compete for its memory reads."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if sys.platform == "linux":
        limits.append(len(os.sched_getaffinity(0)))
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def free_memory() -> int:
    """Bytes that this process can still take without swapping."""
    taken = psutil.Process().memory_info().rss
    limits = [max(limit - taken, 0) for limit in _cgroup_numbers("memory.max")]
    return min([psutil.virtual_memory().available, *limits])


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


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no cgroups here, or the limit is "max"
        return []
