"""Who holds which pages of the KV cache, and which buffers of recurrent state. It touches no tensor."""

from collections import deque
from collections.abc import Iterable
from typing import TypeAlias

from infercore import EngineError
from infercore_torch.kernels import PAGE_SIZE

Owner: TypeAlias = int | str
"""A sequence's slot, or a snapshot's name."""
ZEROS, SCRATCH = 0, 1
"""Buffers that no one holds: the state at position 0, and where the rows that pad a batch write."""


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


class _Pool:
    """Counts the users of each of `count` items, of which the first few are never given out."""

    def __init__(self, count: int, reserved: int, noun: str) -> None:
        self._users, self._noun = [0] * count, noun
        self._free = list(range(count - 1, reserved - 1, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def _take(self) -> int:
        if not self._free:
            raise EngineError(f"The cache is full, with {len(self._users)} {self._noun}. Release a sequence first.")
        self._users[self._free[-1]] = 1
        return self._free.pop()

    def _give_back(self, items: Iterable[int]) -> None:
        for item in items:
            self._users[item] -= 1
            if not self._users[item]:
                self._free.append(item)


class Pages(_Pool):
    """Forks and snapshots share pages, and a shared page is copied before it is written to.

    Slot 0 and page 0 belong to no sequence. The rows that pad a batch write there.

    Attributes:
        window: How many of a sequence's last positions `trim` keeps. None is all.
        entries: What the device's table has yet to learn: the page at each (slot, index).
        copies: The (source, target) pages that the device has yet to copy, in order.
    """

    def __init__(self, count: int, window: int | None = None) -> None:
        super().__init__(count, 1, "pages")
        self.window = window
        self.entries: dict[tuple[int, int], int] = {}
        self.copies: deque[tuple[int, int]] = deque()
        self._held: dict[Owner, tuple[int, list[int]]] = {}  # how many were trimmed, and those that follow

    def reserve(self, slot: int, start: int, end: int) -> None:
        """Forget a sequence's positions from `start` on, and give it pages of its own up to `end`."""
        skipped, pages = self._held.get(slot) or (0, [])
        held = (skipped + len(pages)) * PAGE_SIZE
        if held - PAGE_SIZE < start < end <= held and pages and self._users[pages[-1]] == 1:
            return  # it stays in its last page, as all but one of a page's decoding steps do
        skipped, pages = self.truncate(slot, start)
        if start % PAGE_SIZE and self._users[pages[-1]] > 1:
            shared, own = pages[-1], self._take()
            self._users[shared] -= 1
            self.copies.append((shared, own))
            pages[-1] = self.entries[slot, skipped + len(pages) - 1] = own
        for index in range(skipped + len(pages), pages_for(end)):
            pages.append(self._take())
            self.entries[slot, index] = pages[-1]

    def between(self, owner: Owner, start: int, end: int) -> list[int]:
        """Return the pages with these positions, or with a window, with the last ones before `end`."""
        skipped, pages = self._held[owner]
        return pages[self._first(start, end) - skipped : pages_for(end) - skipped]

    def renew(self, slot: int, start: int, end: int) -> None:
        """Give a sequence pages of its own for all that `between` returns. `start` begins a page."""
        first = self._first(start, end)
        if self.window is not None:
            self.drop(slot)
            self._held[slot] = first, []
        self.reserve(slot, first * PAGE_SIZE, end)

    def truncate(self, owner: Owner, length: int) -> tuple[int, list[int]]:
        skipped, pages = self._held.get(owner) or (0, [])
        kept = pages_for(length)
        if kept < skipped + len(pages):
            skipped = min(skipped, kept)
            self._give_back(reversed(pages[kept - skipped :]))
            del pages[kept - skipped :]
        self._held[owner] = skipped, pages
        return skipped, pages

    def trim(self, slot: int, length: int) -> None:
        """Free the pages behind the window of a sequence that has reached `length`."""
        skipped, pages = self._held[slot]
        if self.window is not None and (count := (length - self.window) // PAGE_SIZE - skipped) > 0:
            self._give_back(pages[:count])
            self._held[slot] = skipped + count, pages[count:]

    def share(self, source: Owner, target: Owner, length: int) -> None:
        """Give `target`, in place of what it has, what `source` has of its first `length` positions."""
        self.drop(target)
        skipped, pages = self._held[source]
        skipped = min(skipped, pages_for(length))
        self._held[target] = skipped, (pages := pages[: pages_for(length) - skipped])
        for index, page in enumerate(pages, skipped):
            self._users[page] += 1
            if isinstance(target, int):
                self.entries[target, index] = page

    def drop(self, owner: Owner) -> None:
        self._give_back(reversed(self._held.pop(owner, (0, []))[1]))

    def _first(self, start: int, end: int) -> int:
        return (start if self.window is None else max(end - self.window, 0)) // PAGE_SIZE


class StateBuffers(_Pool):
    """Forks and snapshots share a buffer, and no state is ever copied: a row reads one buffer and may write another."""

    def __init__(self, count: int) -> None:
        super().__init__(count, SCRATCH + 1, "states")
        self._held: dict[Owner, int] = {}
        self._pending: dict[Owner, int] = {}

    def reserve(self, slot: int, start: int, *, is_ahead: bool) -> tuple[int, int]:
        """Return a row's source and target. One that `is_ahead` leaves its source as it is, until `commit`."""
        self.retract(slot)
        if not start:
            self.drop(slot)
        source = self._held.get(slot, ZEROS)
        if not is_ahead and self._users[source] == 1:
            return source, source
        self._pending[slot] = self._take()
        return source, self._pending[slot]

    def held_by(self, owner: Owner) -> int:
        return self._held[owner]

    def commit(self, slot: int) -> None:
        if (target := self._pending.pop(slot, None)) is not None:
            self.drop(slot)
            self._held[slot] = target

    def retract(self, owner: Owner) -> None:
        if owner in self._pending:
            self._give_back([self._pending.pop(owner)])

    def share(self, source: Owner, target: Owner) -> None:
        self.drop(target)
        self._held[target] = self._held[source]
        self._users[self._held[target]] += 1

    def drop(self, owner: Owner) -> None:
        self.retract(owner)
        if owner in self._held:
            self._give_back([self._held.pop(owner)])
