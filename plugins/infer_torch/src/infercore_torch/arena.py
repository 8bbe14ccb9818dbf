"""Memory for weights."""

import math

import numpy as np
import torch
from torch import Tensor

_BLOCK_BYTES = 128 << 20
_ALIGNMENT = 64  # torch's CPU kernels use aligned loads


class Arena:
    """On the host it cuts tensors from large blocks, which are freed with the last tensor in them.

    Allocated one by one, weights would pin the holes that loading's temporaries leave between them. The blocks are
    numpy's, because on Linux it asks for huge pages, through which weights stream faster.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._rest = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self.device)
        size = math.prod(shape) * dtype.itemsize
        if size + _ALIGNMENT > len(self._rest):  # the tail that is left over was never touched, and costs nothing
            self._rest = np.empty(max(size + _ALIGNMENT, _BLOCK_BYTES), np.uint8)
        start = -self._rest.ctypes.data % _ALIGNMENT
        own, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return torch.from_numpy(own).view(dtype).view(shape)


class Scratch(Arena):
    """For tensors that are soon copied elsewhere. Each is freed by itself."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
