"""Memory that goes back to the system as soon as nothing refers to it."""

import mmap
import sys
from contextlib import suppress

import numpy as np

from infercore.contract import Array

_HUGE_PAGE = 2 << 20


def zeros(size: int, *, huge: bool = False) -> Array:
    """Return uint8 `[size]`, which takes no memory until it is written.

    Decoding reads every weight once for each token, and without `huge` pages address translation slows that.
    """
    slack = _HUGE_PAGE * huge
    try:
        region = mmap.mmap(-1, max(size + slack, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"There is no room for another {size} bytes.") from error
    if huge and sys.platform == "linux":
        with suppress(OSError):  # only advice: some kernels do not take it
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE * huge
    return whole[start : start + size]
