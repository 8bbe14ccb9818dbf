"""The limits that Linux's control groups, v1 or v2, put on this process. Those of every enclosing group count."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cpu_limits(process: Path = _PROCESS) -> Iterator[int]:
    """Yield each quota, in whole cores."""
    for group in _groups(process, "cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2:
            yield math.ceil(quota[0] / quota[1])


def memory_left(process: Path = _PROCESS) -> Iterator[int]:
    """Yield the bytes that each limit leaves, after what all the processes under it hold."""
    for group in _groups(process, "memory"):
        if limits := _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes"):
            used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
            yield max(min(limits) - max(used - _reclaimable(group), 0), 0)


def _reclaimable(group: Path) -> int:
    """The page cache counts as used, but the kernel gives it up. What is mapped is some process's weights or code."""
    words = read_setting(group / "memory.stat").split()
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
    cached = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return max(cached - stat.get("total_mapped_file", stat.get("file_mapped", 0)), 0)


def _groups(process: Path, controller: str) -> Iterator[Path]:
    """Yield the folder of the process's own group, and of each above it that is mounted."""
    lines = (line.split(":", 2) for line in read_setting(process / "cgroup").splitlines())
    paths = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}  # v2's name is empty
    for line in read_setting(process / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            path = paths.get("" if kind == "cgroup2" else controller)
            # A container sees its own group at the mount, whatever the host calls it.
            own = path.relative_to(root) if path and path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount, each) for each in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """Leave out "max" and -1, which mean no limit."""
    return [int(word) for name in names for word in read_setting(group / name).split() if word.isdecimal()]


def read_setting(path: Path) -> str:
    """Return the text of one of the kernel's files, or nothing if this system lacks it."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
