"""Copies between the host and a GPU that wait for nothing queued there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from infercore.contract import Array


def staged(array: Array, device: torch.device) -> Tensor:
    """Return the array as the source of a non-blocking copy. torch keeps pinned memory until the copy is done."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" and array.size else tensor


def upload(array: Array, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)


class Download:
    """Queues copies to the host. Reading them waits for those copies, and not for the work queued after them."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        is_cuda = device.type == "cuda"
        self._copies = [
            torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_cuda).copy_(
                tensor, non_blocking=True
            )
            for tensor in tensors
        ]
        self._done = torch.cuda.current_stream(device).record_event() if is_cuda else None

    def read(self) -> list[Array]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.numpy() for copy in self._copies]
