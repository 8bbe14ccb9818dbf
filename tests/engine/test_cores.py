import pytest

from infercore.engine.cores import performance_cores, threads_for


def machine(folder, siblings, capacities=(), atoms=None):
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings)}
    files |= {f"system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
    for name, text in (files | ({"cpu_atom/cpus": atoms} if atoms else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


def pairs(count):
    return [f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(2 * count)]


@pytest.mark.parametrize(
    ("layout", "physical", "threads"),
    [
        ({"siblings": [*pairs(8), *range(16, 32)], "atoms": "16-31"}, 24, 8),
        ({"siblings": [*pairs(6), *range(12, 22)], "atoms": "12-19,20,21"}, 16, 6),
        ({"siblings": [*pairs(2), *range(4, 12)], "atoms": "4-11"}, 10, 10),
        ({"siblings": range(8), "capacities": [414] * 4 + [1024] * 4}, 8, 4),
        ({"siblings": range(8), "capacities": [280] * 3 + [855] * 4 + [1024]}, 8, 5),
        ({"siblings": range(4), "capacities": [1024] * 4}, 4, 4),
        ({"siblings": pairs(8)}, 8, 8),
        ({"siblings": range(192)}, 192, 64),
    ],
    ids=["8 and 16", "6 and 10", "2 and 8", "big and little", "three sizes", "alike", "two threads a core", "many"],
)
def test_threads_are_for_the_fast_cores_if_there_are_enough(tmp_path, layout, physical, threads):
    fast = performance_cores(range(len(layout["siblings"])), machine(tmp_path, **layout))
    assert threads_for(physical, fast) == threads


def test_only_the_cores_that_the_process_may_use_count(tmp_path):
    devices = machine(tmp_path, [*pairs(8), *range(16, 32)], atoms="16-31")
    assert threads_for(16, performance_cores(range(16, 32), devices)) == 16
    assert threads_for(12, performance_cores(range(8, 20), devices)) == 4
