"""Moves the weights to huge pages, on Linux.

Decoding reads every weight once for each token, and with 4 KiB pages address translation takes about a tenth of
that time. ONNX Runtime repacks the weights into memory of its own, so they can only be found by address.
"""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # from Linux 6.1
# The move copies every weight. A short run would not earn that back, and a first token should not wait for it.
_DELAY_S = 5


@contextmanager
def huge_pages() -> Iterator[None]:
    """Ask, a little later, for huge pages under the memory that the block allocates.

    The advice never changes what memory holds, so it is harmless if it is refused, or if the memory has been freed.
    """
    before = _anonymous_pages()
    yield
    if new := _anonymous_pages() - before:
        timer = threading.Timer(_DELAY_S, _collapse, [sorted(new)])
        timer.daemon = True
        timer.start()


def _collapse(pages: list[int]) -> None:
    madvise = ctypes.CDLL(None).madvise
    for page in pages:
        madvise(ctypes.c_void_p(page * _HUGE_PAGE), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)


def _anonymous_pages() -> set[int]:
    """The numbers of the huge pages that lie wholly in this process's writable, private memory."""
    if sys.platform != "linux":
        return set()
    try:
        # Collapsing overrides this setting, so it is for us to respect it.
        if "[never]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            return set()
        mappings = [line.split() for line in Path("/proc/self/maps").read_bytes().splitlines()]
    except OSError:
        return set()
    pages: set[int] = set()
    for addresses, permissions, _offset, _device, inode, *_ in mappings:
        if permissions == b"rw-p" and inode == b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            pages.update(range(-(-start // _HUGE_PAGE), end // _HUGE_PAGE))
    return pages
