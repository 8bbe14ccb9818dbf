"""The replies that a later request may refer to, kept in memory."""

from collections import OrderedDict
from dataclasses import dataclass, field

SHELF_BYTES = 2**26
_ENTRY_BYTES = 300  # its key, and its place in the dict


class Shelf:
    """Encoded values by their ids, up to `SHELF_BYTES` in all. The least recently used go first."""

    def __init__(self) -> None:
        self._values: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def get(self, key: str) -> bytes | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: str, value: bytes) -> None:
        """`key` is new."""
        self._values[key] = value
        self._size += len(value) + _ENTRY_BYTES
        while self._size > SHELF_BYTES:
            self._size -= len(self._values.popitem(last=False)[1]) + _ENTRY_BYTES


@dataclass(frozen=True)
class Store:
    """Whole conversations are far larger than the items of a reply, and would push them off a shared shelf."""

    conversations: Shelf = field(default_factory=Shelf)
    items: Shelf = field(default_factory=Shelf)
