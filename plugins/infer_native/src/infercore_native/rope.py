"""RoPE's tables, which layers share, and which grow with the longest sequence."""

import ctypes
from dataclasses import replace
from typing import Any

from infercore.contract import Array
from infercore.models import Rotary
from infercore_native.structures import Rope

_MOST_GROWTH = 8192  # at a time, in positions


class RopeTables:
    def __init__(self) -> None:
        self._described: dict[Rotary | None, Rope] = {}
        self._tables: dict[Rotary, tuple[Array, Array]] = {}
        self._reach = 0

    def of(self, rotary: Rotary | None) -> Any:
        """Return a pointer to the structure that always has the current tables."""
        described = Rope(pairs=len(_turning(rotary).frequencies), half=len(rotary.frequencies)) if rotary else Rope()
        return ctypes.pointer(self._described.setdefault(rotary, described))

    def extend(self, end: int) -> None:
        """Nothing is replaced until all that replaces it has been made, so a failure leaves no stale address."""
        if end > self._reach:
            reach = end + min(end, _MOST_GROWTH)
            tables = {rotary: _turning(rotary).tables(reach) for rotary in self._described if rotary}
            for rotary, (cosines, sines) in tables.items():
                self._described[rotary].cosines, self._described[rotary].sines = cosines.ctypes.data, sines.ctypes.data
            self._tables, self._reach = tables, reach


def _turning(rotary: Rotary) -> Rotary:
    """Leave out the last pairs, if they stay as they are at every position."""
    count = len(rotary.frequencies)
    while count > 1 and rotary.magnitude == 1 and not rotary.frequencies[count - 1]:
        count -= 1
    return replace(rotary, frequencies=rotary.frequencies[:count])
