"""How many threads suit a CPU whose cores are many, or of unlike speeds."""

import ctypes
import os
import sys
from collections.abc import Collection
from pathlib import Path

import psutil

from infercore.engine.cgroups import read_setting

_DEVICES = Path("/sys/devices")
_FEWEST_FAST = 4  # with fewer, as in a thin laptop, the efficiency cores are most of the machine
_MOST_THREADS = 64  # far fewer saturate the memory, and a small matrix has no more parts to share


def useful_cores() -> int:
    """Physical cores, without the efficiency cores if there are enough others. A step waits for its slowest thread."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        return threads_for(min(physical, len(allowed)), performance_cores(allowed))
    if sys.platform == "darwin":
        count, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
        ctypes.CDLL(None).sysctlbyname(
            b"hw.perflevel0.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, None
        )
        return threads_for(physical, count.value)
    return threads_for(physical, 0)


def threads_for(physical: int, fast: int) -> int:
    """`fast` is 0 if it is not known."""
    return min(physical, fast if fast >= _FEWEST_FAST else physical, _MOST_THREADS)


def performance_cores(allowed: Collection[int], devices: Path = _DEVICES) -> int:
    """Count them among the `allowed` CPUs, or return 0 if Linux knows of no others.

    It lists Intel's efficiency cores, and gives each of Arm's a capacity.
    """
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in allowed}
    capacities = {cpu: int(read_setting(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}
    slow = {cpu for cpu in allowed if 2 * capacities[cpu] < max(capacities.values())}
    for span in filter(None, read_setting(devices / "cpu_atom/cpus").strip().split(",")):
        first, _, last = span.partition("-")
        slow |= set(range(int(first), int(last or first) + 1))
    cores = {read_setting(folders[cpu] / "topology/thread_siblings_list") or cpu for cpu in allowed if cpu not in slow}
    return len(cores) if slow else 0
