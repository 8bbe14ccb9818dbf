"""Where a step's time goes on the device, by torch's profiler."""

import time
from collections import defaultdict
from collections.abc import Iterable

_TOP, _NAME_LENGTH = 14, 70


class KernelProfile:
    """It records from when it is made. Without CUDA, torch's operators stand for the kernels."""

    def __init__(self, device: str) -> None:
        import torch

        self._kind = "CUDA" if device == "cuda" else "CPU"
        config = None if device == "cuda" else torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        activity = getattr(torch.profiler.ProfilerActivity, self._kind)
        self._profiler = torch.profiler.profile(activities=[activity], experimental_config=config)
        self._profiler.start()
        self._started = time.perf_counter()

    def stop(self, steps: int) -> str:
        wall_ms = (time.perf_counter() - self._started) * 1e3
        self._profiler.stop()
        assert self._profiler.profiler
        assert self._profiler.profiler.kineto_results
        # The raw events, since `events()` takes seconds to build its tree.
        every = self._profiler.profiler.kineto_results.events()
        events = [each for each in every if each.device_type().name == self._kind]
        busy_ms = _union((each.start_ns(), each.start_ns() + each.duration_ns()) for each in events) / 1e6
        times: dict[str, list[float]] = defaultdict(list)
        for each in events:
            times[each.name()].append(each.duration_ns() / 1e3)
        lines = [
            f"{steps} steps. A step: {wall_ms / steps:.3f} ms of wall time, {busy_ms / steps:.3f} ms busy "
            f"({busy_ms / wall_ms:.0%}), {len(events) / steps:.0f} kernels.",
            f"{'µs a step':>10} {'count':>7} {'mean µs':>9}  kernel",
        ]
        for name, own in sorted(times.items(), key=lambda pair: -sum(pair[1]))[:_TOP]:
            lines.append(f"{sum(own) / steps:10.1f} {len(own):7} {sum(own) / len(own):9.1f}  {name[:_NAME_LENGTH]}")
        return "\n".join(lines)


def _union(intervals: Iterable[tuple[int, int]]) -> int:
    total = reached = 0
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
