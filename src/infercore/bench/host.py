"""The host's memory: how fast it is, and how much of it this process has used."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from infercore.engine.machine import free_memory

_COPY_BYTES = 1 << 29  # many times any CPU cache
_ROUNDS = 7


def copy_bandwidth(threads: int) -> float:
    """The bytes read plus the bytes written in a second, in the best round of copying."""
    source = np.ones((threads, max(min(_COPY_BYTES, free_memory() // 4) // threads, 1)), np.uint8)
    target = np.ones_like(source)
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            list(pool.map(np.copyto, target, source))
            seconds.append(time.perf_counter() - started)
    return 2 * source.nbytes / min(seconds)


def peak_memory() -> int:
    """The most resident bytes since the process started."""
    if sys.platform == "win32":
        peak: int = psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":  # there, getrusage would count the parent's memory from before exec
        with open("/proc/self/status", "rb") as status:
            peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith(b"VmHWM:"))
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak
