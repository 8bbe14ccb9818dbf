"""What this machine can give a model. A container's limits count, where there are any."""

import math
import os
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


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


def cache_dir() -> Path:
    if chosen := os.environ.get("INFERCORE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "infercore")


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):  # no cgroups here, or the limit is "max"
        return []
