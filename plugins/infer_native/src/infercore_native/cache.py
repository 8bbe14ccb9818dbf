"""A stage's cache: KV pages for full attention, KV pages for sliding windows, and recurrent states."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from infercore import Row
from infercore_native import structures
from infercore_native.memory import Arena
from infercore_native.pages import Pages
from infercore_native.states import States


class CacheKind(IntEnum):
    """The first two index a row's page tables in C."""

    FULL = 0
    WINDOW = 1
    STATE = 2


@dataclass(frozen=True)
class CacheNeed:
    """One layer's bytes in each page, or in each state. They are whole pages of the system's memory."""

    kind: CacheKind
    size: int
    window: int = 0


class Cache:
    """The layers of one kind lie side by side in each page or state, at their `offsets`.

    A snapshot is held like a sequence that has no pages of full attention.
    """

    def __init__(self, needs: Sequence[CacheNeed]) -> None:
        sizes, self.offsets = dict.fromkeys(CacheKind, 0), list[int]()
        for need in needs:
            self.offsets.append(sizes[need.kind])
            sizes[need.kind] += need.size
        self._arena = Arena()
        windows = {CacheKind.FULL: 0, CacheKind.WINDOW: max(need.window for need in needs)}
        self._pages = {kind: Pages(self._arena, sizes[kind], window) for kind, window in windows.items() if sizes[kind]}
        self._window = self._pages.get(CacheKind.WINDOW)
        self._states = States(self._arena, sizes[CacheKind.STATE]) if sizes[CacheKind.STATE] else None

    @property
    def used_bytes(self) -> int:
        return self._arena.used_bytes

    def reserve(self, rows: Sequence[Row]) -> list[structures.Row]:
        """Make room for the rows, and describe them to the kernels. All that they rewind is freed first."""
        for pages in self._pages.values():
            for row in rows:
                pages.cut(row.sequence_id, row.start)
        return [self._reserve(row) for row in rows]

    def trim(self, rows: Sequence[Row]) -> None:
        """Free what lies behind the windows, once the rows have run."""
        if self._window:
            for row in rows:
                self._window.trim(row.sequence_id)

    def copy(self, source: str, target: str, length: int) -> None:
        for pages in self._pages.values():
            pages.share(source, target, length)
        if self._states:
            self._states.copy(source, target)

    def move(self, source: str, target: str, length: int) -> None:
        for pages in self._pages.values():
            pages.move(source, target, length)
        if self._states:
            self._states.move(source, target)

    def share_state(self, source: str, target: str, length: int) -> None:
        """Save or restore a snapshot: give `target` the windows and the state that `source` has."""
        if self._window:
            self._window.share(source, target, length)
        if self._states:
            self._states.share(source, target)

    def drop(self, name: str) -> None:
        for pages in self._pages.values():
            pages.drop(name)
        if self._states:
            self._states.drop(name)

    def _reserve(self, row: Row) -> structures.Row:
        tables: list[int | None] = [None, None]
        for kind, pages in self._pages.items():
            tables[kind] = pages.extend(row.sequence_id, row.start + row.length).buffer_info()[0]
        states = self._states.advance(row.sequence_id, is_empty=not row.start) if self._states else (None, None)
        return structures.Row(*tables, *states, row.start, row.length)
