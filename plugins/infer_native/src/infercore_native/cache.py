"""A stage's cache: KV pages for full attention, KV pages for sliding windows, and recurrent states."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from infercore import EngineError, Row
from infercore.contract import Array, CachePart
from infercore_native import structures
from infercore_native.memory import Arena
from infercore_native.pages import Pages
from infercore_native.states import States

_FORMAT_VERSION = 2  # of what the kernels keep in a page or a state


class CacheKind(IntEnum):
    """The first two index a row's page tables in C."""

    FULL = 0
    WINDOW = 1
    STATE = 2


@dataclass(frozen=True)
class CacheNeed:
    """One layer's bytes in each page, or in each state. They are whole cache lines.

    What `is_scratch` is not read after its layer has run, so all such layers use the same bytes.
    """

    kind: CacheKind
    size: int
    window: int = 0
    is_scratch: bool = False


class Cache:
    """The layers of one kind lie side by side in each page or state, at their `offsets`.

    A snapshot is held like a sequence that has no pages of full attention. An exported part is whole pages and states.
    """

    def __init__(self, needs: Sequence[CacheNeed]) -> None:
        sizes, self.offsets = dict.fromkeys(CacheKind, 0), list[int]()
        sizes[CacheKind.FULL] = max(need.size * need.is_scratch for need in needs)
        for need in needs:
            self.offsets.append(0 if need.is_scratch else sizes[need.kind])
            sizes[need.kind] += 0 if need.is_scratch else need.size
        self.format = f"{_FORMAT_VERSION} {[(need.kind.name, need.size, need.window) for need in needs]}"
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

    def read(self, name: str, part: CachePart) -> Array:
        return np.concatenate([np.empty(0, np.uint8), *self._slots(name, part)])

    def write(self, name: str, part: CachePart, data: Array) -> None:
        if pages := self._pages_of(part):
            pages.renew(name, part.start, part.end)
        if part.is_state and self._states:
            self._states.advance(name, is_empty=True)
        slots = self._slots(name, part)
        if (size := sum(map(len, slots))) != len(data):
            raise EngineError(f"{part} takes {size} bytes, not {len(data)}.")
        for slot in slots:
            slot[:], data = data[: len(slot)], data[len(slot) :]

    def _pages_of(self, part: CachePart) -> Pages | None:
        return self._pages.get(CacheKind.WINDOW if part.is_state else CacheKind.FULL)

    def _slots(self, name: str, part: CachePart) -> list[Array]:
        addresses = list(pages.addresses(name, part.start, part.end)) if (pages := self._pages_of(part)) else []
        if part.is_state and self._states:
            addresses.append(self._states.address(name))
        return [self._arena.view(address) for address in addresses]

    def _reserve(self, row: Row) -> structures.Row:
        tables: list[int | None] = [None, None]
        for kind, pages in self._pages.items():
            tables[kind] = pages.extend(row.sequence_id, row.start + row.length).buffer_info()[0]
        states = self._states.advance(row.sequence_id, is_empty=not row.start) if self._states else (None, None)
        return structures.Row(*tables, *states, row.start, row.length)
