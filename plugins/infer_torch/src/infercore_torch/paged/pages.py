"""Which pages each sequence has. It touches no tensor."""

from collections import deque

from infercore import EngineError
from infercore_torch.kernels import PAGE_SIZE


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


class Pages:
    """Forks share pages, and a shared page is copied before it is written to.

    Slot 0 and page 0 belong to no sequence. The rows that pad a batch write there.

    Attributes:
        entries: What the device's table has yet to learn: the page at each (slot, index).
        copies: The (source, target) pages that the device has yet to copy, in order.
    """

    def __init__(self, count: int, max_sequences: int) -> None:
        self.entries: dict[tuple[int, int], int] = {}
        self.copies: deque[tuple[int, int]] = deque()
        self._users = [0] * count
        self._free = list(range(count - 1, 0, -1))
        self._free_slots = list(range(max_sequences, 0, -1))
        self._held: dict[str, tuple[int, list[int]]] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def reserve(self, sequence_id: str, start: int, end: int) -> int:
        """Forget a sequence's positions from `start` on, give it pages of its own up to `end`, and return its slot."""
        slot, pages = self._held.get(sequence_id) or self._open(sequence_id)
        self._truncate(pages, start)
        if start % PAGE_SIZE and self._users[pages[-1]] > 1:
            shared, own = pages[-1], self._take()
            self._users[shared] -= 1
            self.copies.append((shared, own))
            pages[-1] = self.entries[slot, len(pages) - 1] = own
        for index in range(len(pages), pages_for(end)):
            pages.append(self._take())
            self.entries[slot, index] = pages[-1]
        return slot

    def share(self, source: str, target: str, length: int) -> None:
        slot, pages = self._open(target)
        pages += self._held[source][1][: pages_for(length)]
        for index, page in enumerate(pages):
            self._users[page] += 1
            self.entries[slot, index] = page

    def move(self, source: str, target: str, length: int) -> None:
        self._held[target] = self._held.pop(source)
        self._truncate(self._held[target][1], length)

    def drop(self, sequence_id: str) -> None:
        if sequence_id in self._held:
            slot, pages = self._held.pop(sequence_id)
            self._truncate(pages, 0)
            self._free_slots.append(slot)

    def _open(self, sequence_id: str) -> tuple[int, list[int]]:
        if not self._free_slots:
            raise EngineError(f"The cache is full, with {len(self._held)} sequences. Release one first.")
        self._held[sequence_id] = self._free_slots.pop(), []
        return self._held[sequence_id]

    def _take(self) -> int:
        if not self._free:
            raise EngineError(f"The cache is full, with {len(self._users)} pages. Release a sequence first.")
        self._users[self._free[-1]] = 1
        return self._free.pop()

    def _truncate(self, pages: list[int], length: int) -> None:
        while len(pages) > pages_for(length):
            self._users[page := pages.pop()] -= 1
            if not self._users[page]:
                self._free.append(page)
