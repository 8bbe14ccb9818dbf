"""CUDA graphs of the decoding step, one for each of a few batch sizes."""

from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from infercore_torch.devices import capture_lock
from infercore_torch.kernels import LONGEST_STEP

Step: TypeAlias = Callable[[], Tensor]

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_DRAFTED = 64  # positions that have graphs for the sake of drafts
_POOLED_STREAMS = 32  # torch hands out the same ones in turn
_STREAMS: WeakKeyDictionary[torch.cuda.CUDAGraph, torch.cuda.Stream] = WeakKeyDictionary()


def batch_sizes(max_sequences: int) -> list[int]:
    """The counts of positions worth a graph, ascending. Beyond them, arithmetic hides the cost of launches."""
    most = max(max_sequences, min(max_sequences * LONGEST_STEP, _DRAFTED))
    return sorted({min(size, most) for size in _SIZES})


class Recorder:
    """Its graphs share their memory, so a step's result must be used before another step runs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: Any = torch.cuda.graph_pool_handle()
        self._stream: torch.cuda.Stream | None = None

    def record(self, step: Step) -> Step:
        """Return a function that repeats the work of `step` on whatever its input tensors then hold."""
        with capture_lock(self._device):
            if self._stream is None:
                self._stream = _unused_stream(self._device)
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                step()  # compiles the kernels and starts cuBLAS, which a capture does not allow
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                result = step()
            _STREAMS[graph] = self._stream

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Freeing a graph frees the cuBLAS workspace of its stream, so another model's graphs must not have the same."""
    taken = set(_STREAMS.values())
    for _ in range(_POOLED_STREAMS):
        if (stream := torch.cuda.Stream(device)) not in taken:
            break
    return stream
