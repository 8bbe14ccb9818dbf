"""The KV cache: pages that are made as a sequence grows, and that forks share until one writes to them."""

from dataclasses import dataclass, field

import numpy as np

from infercore.contract import Array
from infercore_native import memory
from infercore_native.structures import PAGE


@dataclass
class _Pages:
    """Another sequence may have the first `shared` too."""

    pages: list[Array] = field(default_factory=list)
    addresses: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    shared: int = 0


class KVCache:
    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._sequences: dict[str, _Pages] = {}

    def reserve(self, sequence_id: str, start: int, end: int) -> Array:
        """Return the addresses of the sequence's pages, with those from position `start` to `end` its own to write."""
        own = self._sequences.setdefault(sequence_id, _Pages())
        first, count = start // PAGE, -(-end // PAGE)
        if first < own.shared or count != len(own.pages):
            pages = own.pages[:count] if first >= own.shared else own.pages[:first]
            if first < own.shared and start % PAGE:
                pages.append(copy := memory.zeros(self._page_bytes))
                copy[:] = own.pages[first]
            pages += [memory.zeros(self._page_bytes) for _ in range(count - len(pages))]
            kept = min(first, len(own.addresses))
            added = np.array([page.ctypes.data for page in pages[kept:]], np.uint64)
            own.pages, own.addresses, own.shared = pages, np.append(own.addresses[:kept], added), min(own.shared, first)
        return own.addresses

    def copy(self, source: str, target: str, length: int) -> None:
        donor, count = self._sequences[source], -(-length // PAGE)
        donor.shared = max(donor.shared, count)
        self._sequences[target] = _Pages(donor.pages[:count], donor.addresses[:count], count)

    def move(self, source: str, target: str, length: int) -> None:
        donor, count = self._sequences.pop(source), -(-length // PAGE)
        self._sequences[target] = _Pages(donor.pages[:count], donor.addresses[:count], min(donor.shared, count))

    def drop(self, sequence_id: str) -> None:
        self._sequences.pop(sequence_id, None)
