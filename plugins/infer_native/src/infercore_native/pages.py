"""The paged KV cache of some layers. Sequences and snapshots share a page until one would overwrite another's part."""

from array import array
from dataclasses import dataclass, field

from infercore_native.memory import Arena
from infercore_native.structures import PAGE


@dataclass(eq=False)
class _Table:
    """The pages of `length` positions. Those before `first` have been freed."""

    addresses: "array[int]" = field(default_factory=lambda: array("Q"))
    first: int = 0
    length: int = 0


class Pages:
    """With a `window`, `trim` keeps only the pages of that many last positions."""

    def __init__(self, arena: Arena, page_bytes: int, window: int = 0) -> None:
        self._arena, self._page_bytes, self._window = arena, page_bytes, window
        self._tables: dict[str, _Table] = {}
        self._holders: dict[int, set[_Table]] = {}

    def cut(self, name: str, length: int) -> None:
        """Free the pages that lie wholly beyond `length` positions."""
        if table := self._tables.get(name):
            count = -(-length // PAGE)
            while len(table.addresses) > count:
                self._let_go(table, table.addresses.pop())
            table.first, table.length = min(table.first, count), min(table.length, length)

    def extend(self, name: str, end: int) -> "array[int]":
        """Return the addresses of a sequence's pages, with room to write from its length up to position `end`."""
        table = self._tables.get(name) or self._tables.setdefault(name, _Table())
        pages = table.addresses
        if table.length % PAGE and any(other.length > table.length for other in self._holders[pages[-1]]):
            copy = self._held(table, self._arena.take_copy(pages[-1], self._page_bytes))
            self._let_go(table, pages[-1])
            pages[-1] = copy
        while len(pages) * PAGE < end:
            pages.append(self._held(table, self._arena.take(self._page_bytes)))
        table.length = end
        return pages

    def addresses(self, name: str, start: int, end: int) -> "array[int]":
        """Return those of the pages with these positions, or with a window, with the last ones before `end`."""
        first = self._first_kept(end) if self._window else start // PAGE
        return self._tables[name].addresses[first : -(-end // PAGE)]

    def renew(self, name: str, start: int, end: int) -> None:
        """Give a sequence pages of its own for all that `addresses` returns. `start` begins a page."""
        self.cut(name, 0 if self._window else start)
        if first := self._first_kept(end):
            self._tables[name] = _Table(array("Q", [0] * first), first, first * PAGE)
        self.extend(name, end)

    def trim(self, name: str) -> None:
        """Free the pages behind the window."""
        table = self._tables[name]
        while table.first < self._first_kept(table.length):
            self._let_go(table, table.addresses[table.first])
            table.addresses[table.first] = 0
            table.first += 1

    def share(self, source: str, target: str, length: int) -> None:
        """Give `target`, in place of what it had, those pages that `source` has of its first `length` positions."""
        donor, count = self._tables[source], -(-length // PAGE)
        self.drop(target)
        table = self._tables[target] = _Table(donor.addresses[:count], min(donor.first, count), length)
        for address in table.addresses[table.first :]:
            self._held(table, address)

    def move(self, source: str, target: str, length: int) -> None:
        self._tables[target] = self._tables.pop(source)
        self.cut(target, length)

    def drop(self, name: str) -> None:
        self.cut(name, 0)
        self._tables.pop(name, None)

    def _first_kept(self, length: int) -> int:
        return max(length - self._window, 0) // PAGE if self._window else 0

    def _held(self, table: _Table, address: int) -> int:
        self._holders.setdefault(address, set()).add(table)
        return address

    def _let_go(self, table: _Table, address: int) -> None:
        if address:
            self._holders[address].remove(table)
            if not self._holders[address]:
                del self._holders[address]
                self._arena.free(address)
