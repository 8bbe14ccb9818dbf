"""Finding a device, and asking about its memory."""

import ctypes
import platform
import threading
import time
from contextlib import AbstractContextManager, nullcontext

import torch

from infercore import ConfigError
from infercore.contract import DeviceFigures

_USABLE = 0.95  # the rest is for the driver, cuBLAS and the allocator's rounding
_USABLE_IF_SHARED = 0.8  # other programs need the same memory
_COPY_BYTES = 1 << 30  # many times any cache
_COPIES = 20
_MPS_LOCK, _CAPTURE_LOCK = threading.RLock(), threading.RLock()


def available() -> list[str]:
    """The kinds of device here, the fastest first."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    return [name for name, is_present in present.items() if is_present]


def resolve(name: str | None) -> torch.device:
    kind, colon, index = (name or available()[0]).partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else int(kind in available())
    if not count or (colon and index not in map(str, range(count))):
        raise ConfigError(f"There is no device {name!r}. torch finds {count} of the kind {kind}, counted from 0.")
    return torch.device("cuda", int(index or 0)) if kind == "cuda" else torch.device(kind)


def lock(device: torch.device) -> AbstractContextManager[object]:
    """Hold this to use the device. Each stage has a thread, and torch's MPS backend can crash when two work at once."""
    return _MPS_LOCK if device.type == "mps" else nullcontext()


def capture_lock(device: torch.device) -> AbstractContextManager[object]:
    """Hold this to capture a CUDA graph, and for whatever would break another engine's capture.

    That is to wait for the whole device, to give memory back, to draw random numbers or to free a graph. Steps do none.
    """
    return _CAPTURE_LOCK if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        with capture_lock(device):
            torch.cuda.synchronize(device)


def free_memory(device: torch.device, host_free: int) -> int | None:
    """The bytes that a model may take on the device. None means that it is the host."""
    if device.type == "cuda":
        return_unused_memory(device)
        return int(torch.cuda.mem_get_info(device)[0] * _USABLE)
    if device.type == "mps":
        allowed = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return int(min(allowed, host_free) * _USABLE_IF_SHARED)
    return None


def return_unused_memory(device: torch.device) -> None:
    if device.type == "cuda":
        with capture_lock(device):
            torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
    elif platform.libc_ver()[0] == "glibc":  # which otherwise keeps the holes in its heap
        ctypes.CDLL(None).malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    # Only CUDA's allocator has a class for it.
    signs = ("out of memory", "can't allocate memory", "not enough memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def measure(device: torch.device, host_free: int) -> DeviceFigures | None:
    is_cuda = device.type == "cuda"
    # MPS keeps no peak, but its allocator holds on to what it has taken.
    held = torch.mps.driver_allocated_memory() if device.type == "mps" else 0
    peak = torch.cuda.max_memory_reserved(device) if is_cuda else held
    if (free := free_memory(device, host_free)) is None:
        return None
    bandwidth = probe_bandwidth(device, free)
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    name = torch.cuda.get_device_name(device) if is_cuda else device.type
    return DeviceFigures(name=name, copy_bandwidth=bandwidth, peak_memory=peak)


def probe_bandwidth(device: torch.device, free: int) -> float:
    """`copy_bandwidth` within `free` bytes, which it gives back."""
    bandwidth = copy_bandwidth(device, min(_COPY_BYTES, free // 3))
    return_unused_memory(device)
    return bandwidth


def copy_bandwidth(device: torch.device, size: int) -> float:
    """The bytes read and written a second, in the best of three rounds."""
    with capture_lock(device):
        source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(3):
        target[0].item()  # waits for the device
        started = time.perf_counter()
        for _ in range(_COPIES):
            target.copy_(source)
        target[0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * source.nbytes * _COPIES / min(seconds)
