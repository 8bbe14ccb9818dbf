"""RoPE's tables, which layers share, and which grow with the longest sequence."""

import ctypes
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
        return ctypes.pointer(self._described.setdefault(rotary, Rope(pairs=len(rotary.frequencies) if rotary else 0)))

    def extend(self, end: int) -> None:
        """Nothing is replaced until all that replaces it has been made, so a failure leaves no stale address."""
        if end > self._reach:
            reach = end + min(end, _MOST_GROWTH)
            tables = {rotary: rotary.tables(reach) for rotary in self._described if rotary}
            for rotary, (cosines, sines) in tables.items():
                self._described[rotary].cosines, self._described[rotary].sines = cosines.ctypes.data, sines.ctypes.data
            self._tables, self._reach = tables, reach
