"""Memory that goes back to the system when it is no longer needed."""

import ctypes
import mmap
import sys
from collections import defaultdict
from contextlib import suppress

import numpy as np

from infercore.contract import Array
from infercore_native.structures import rounded_up

SYSTEM_PAGE = mmap.PAGESIZE
CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_MOST_WARM = 8  # of each size


def zeros(size: int, *, huge: bool = False) -> Array:
    """Return uint8 `[size]`, which takes no memory until it is written.

    Decoding reads every weight once for each token, and without `huge` pages address translation slows that.
    """
    whole = np.frombuffer(_mapped(size + _HUGE_PAGE * huge, "MADV_HUGEPAGE" if huge else None), np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE * huge
    return whole[start : start + size]


class Arena:
    """Slots of a few sizes, cut from large mappings, since a process may have only so many of those.

    A few freed slots stay warm, to be used again with no page faults. They go back to the system before any cold slot
    is given out, so that the memory held is never more than has been in use at once.
    """

    def __init__(self) -> None:
        self.used_bytes = 0
        self._places: dict[int, tuple[mmap.mmap, int, int]] = {}  # each address's mapping, offset and size
        self._warm: defaultdict[int, list[int]] = defaultdict(list)
        self._cold: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, size: int) -> int:
        """Return the address of `size` bytes, which may still hold what their last user wrote."""
        size = rounded_up(size, CACHE_LINE)
        if not self._warm[size]:
            for addresses in self._warm.values():
                while addresses:
                    self._cool(addresses.pop())
            if not self._cold[size]:
                self._add_slab(size)
        self.used_bytes += size
        return (self._warm[size] or self._cold[size]).pop()

    def take_copy(self, source: int, size: int) -> int:
        ctypes.memmove(address := self.take(size), source, size)
        return address

    def view(self, address: int) -> Array:
        """Return a slot's bytes, not a copy of them."""
        slab, offset, size = self._places[address]
        return np.frombuffer(slab, np.uint8, size, offset)

    def free(self, address: int) -> None:
        size = self._places[address][2]
        self.used_bytes -= size
        if len(self._warm[size]) < _MOST_WARM:
            self._warm[size].append(address)
        else:
            self._cool(address)

    def _cool(self, address: int) -> None:
        slab, offset, size = self._places[address]
        start = rounded_up(offset, SYSTEM_PAGE)  # a page that it shares with a neighbour stays
        if (length := (offset + size - start) // SYSTEM_PAGE * SYSTEM_PAGE) > 0:
            with suppress(OSError):  # locked memory cannot be given back
                slab.madvise(mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE, start, length)
        self._cold[size].append(address)

    def _add_slab(self, size: int) -> None:
        slab = _mapped(max(_SLAB // size, 1) * size, "MADV_NOHUGEPAGE")  # a huge page would hold freed slots too
        start = np.frombuffer(slab, np.uint8).ctypes.data
        places = {start + offset: (slab, offset, size) for offset in range(0, len(slab), size)}
        self._places |= places
        self._cold[size] += reversed(places)


def _mapped(size: int, advice: str | None) -> mmap.mmap:
    try:
        region = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"There is no room for another {size} bytes.") from error
    if advice and sys.platform == "linux":
        with suppress(OSError):  # only advice: some kernels do not take it
            region.madvise(getattr(mmap, advice))
    return region
