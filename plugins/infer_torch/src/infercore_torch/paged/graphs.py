"""CUDA graphs of the decoding step, one for each of a few batch sizes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Step: TypeAlias = Callable[[], Tensor]

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def batch_sizes(max_sequences: int) -> list[int]:
    """The sizes worth a graph, ascending. Beyond them, a step's arithmetic hides the cost of launching it."""
    return sorted({min(size, max_sequences) for size in _SIZES})


class Recorder:
    """Its graphs share their memory, so a step's result must be used before another step runs."""

    def __init__(self, device: torch.device) -> None:
        self._pool: Any = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def record(self, step: Step) -> Step:
        """Return a function that repeats the work of `step` on whatever its input tensors then hold."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # compiles the kernels and starts cuBLAS, which a capture does not allow
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = step()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay
