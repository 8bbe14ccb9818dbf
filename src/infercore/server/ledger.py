"""Counts the memory that requests make the server hold, from the first byte of a body to the last of its reply."""

from infercore.contract import OverloadedError

MAX_HELD_BYTES = 2**30
_SMALL_BYTES = 2**21
_FOR_LARGE = 3 / 4  # so that large requests cannot shut small ones out


class Ledger:
    def __init__(self) -> None:
        self.held = 0


class Claim:
    """One request's share of a ledger, which it gives back at the end of its `with` block."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._size = ledger, 0

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self._ledger.held -= self._size

    def add(self, size: int) -> None:
        """Count what is about to be held, or raise an OverloadedError if other requests leave no room for it."""
        most = MAX_HELD_BYTES * (1 if self._size + size <= _SMALL_BYTES else _FOR_LARGE)
        if self._ledger.held + size > most and self._ledger.held > self._size:
            raise OverloadedError("Other requests hold all the memory that the server has for them. Try again soon.")
        self.adjust(size)

    def adjust(self, change: int) -> None:
        """Count what cannot be refused, or give some back."""
        self._ledger.held += change
        self._size += change
