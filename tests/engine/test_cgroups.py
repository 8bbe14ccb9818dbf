"""Limits, read from folders that are laid out as the kernel's are."""

from functools import partial

import pytest

from infercore.engine import cgroups, machine


@pytest.fixture
def process(tmp_path):
    def lay_out(membership, mounts, files):
        lines = ["22 1 8:1 / / rw - ext4 /dev/sda1 rw"]
        lines += [f"30 22 0:26 {root} {tmp_path / at} rw shared:4 - {kind}" for root, at, kind in mounts]
        for name, text in {"cgroup": membership, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return lay_out


V2 = [("/", "fs", "cgroup2 cgroup2 rw")]


def limits(process):
    return list(cgroups.cpu_limits(process)), list(cgroups.memory_left(process))


def test_a_limit_on_an_enclosing_group_counts(process):
    own = {"fs/pod/app/cpu.max": "max 100000", "fs/pod/app/memory.max": "max", "fs/pod/app/memory.current": 100}
    pod = {"fs/pod/cpu.max": "250000 100000", "fs/pod/memory.max": 1000, "fs/pod/memory.current": 700}
    assert limits(process("0::/pod/app", V2, own | pod)) == ([3], [300])


def test_the_page_cache_is_free_unless_it_is_mapped(process):
    stat = "anon 200\nactive_file 300\ninactive_file 400\nfile_mapped 50"
    files = {"fs/memory.max": 2000, "fs/memory.high": 1000, "fs/memory.current": 900, "fs/memory.stat": stat}
    assert limits(process("0::/", V2, files)) == ([], [750])


@pytest.mark.parametrize(("root", "own"), [("/docker/a", "."), ("/", "docker/a")], ids=["in a container", "on a host"])
def test_version_1_is_read(process, root, own):
    mounts = [(root, "cpu", "cgroup cgroup rw,cpu,cpuacct"), (root, "memory", "cgroup cgroup rw,memory"), *V2]
    files = {
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
        f"cpu/{own}/cpu.cfs_quota_us": 50000,
        f"cpu/{own}/cpu.cfs_period_us": 100000,
        f"memory/{own}/memory.limit_in_bytes": 1000,
        f"memory/{own}/memory.usage_in_bytes": 900,
        f"memory/{own}/memory.stat": "inactive_file 1\ntotal_inactive_file 500\ntotal_mapped_file 100",
    }
    assert limits(process("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/", mounts, files)) == ([1], [500])


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    assert limits(tmp_path) == ([], [])


def test_threads_and_memory_follow_the_limits(process, monkeypatch):
    folder = process("0::/", V2, {"fs/cpu.max": "1000 100000", "fs/memory.max": 5000, "fs/memory.current": 1000})
    for name in ("cpu_limits", "memory_left"):
        monkeypatch.setattr(cgroups, name, partial(getattr(cgroups, name), folder))
    assert (machine.default_threads(), machine.free_memory()) == (1, 4000)
