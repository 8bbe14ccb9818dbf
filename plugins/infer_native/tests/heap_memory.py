"""A pytest plugin for `nox -s sanitize`. It puts the kernels' memory on the heap, as ASan watches no mapping."""

import ctypes
import weakref

import numpy as np

from infercore_native import cache, memory

_LIBC = ctypes.CDLL(None)


def _allocated(size):
    address = ctypes.c_void_p()
    if _LIBC.posix_memalign(ctypes.byref(address), ctypes.c_size_t(memory.SYSTEM_PAGE), ctypes.c_size_t(size)):
        raise MemoryError
    return ctypes.memset(address, 0, size)


def _free(address):
    _LIBC.free(ctypes.c_void_p(address))


def zeros(size, *, huge=False):
    block = (ctypes.c_uint8 * size).from_address(address := _allocated(size))
    weakref.finalize(block, _free, address)
    return np.frombuffer(block, np.uint8)


class HeapArena(memory.Arena):
    def __init__(self):
        self.used_bytes, self._sizes = 0, {}

    def take(self, size):
        self._sizes[address := _allocated(size)] = size
        self.used_bytes += size
        return address

    def view(self, address):
        return np.frombuffer((ctypes.c_uint8 * self._sizes[address]).from_address(address), np.uint8)

    def free(self, address):
        self.used_bytes -= self._sizes.pop(address)
        _free(address)


def pytest_configure():
    memory.zeros, cache.Arena = zeros, HeapArena
