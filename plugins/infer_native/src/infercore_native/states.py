"""Recurrent states. Saving and restoring copy nothing, since the kernels can read one state and write another."""

from collections import Counter

from infercore_native.memory import Arena


class States:
    """A sequence shares its state only with snapshots, which outlast the pass that reads it."""

    def __init__(self, arena: Arena, size: int) -> None:
        self._arena, self._size = arena, size
        self._addresses: dict[str, int] = {}
        self._holders = Counter[int]()

    def advance(self, name: str, *, is_empty: bool) -> tuple[int | None, int]:
        """Return where a sequence's next row reads its state, if it has any, and where the row writes it."""
        before = self._addresses.get(name)
        if before is None or self._holders[before] > 1:
            self._give(name, self._arena.take(self._size))
        return None if is_empty else before, self._addresses[name]

    def address(self, name: str) -> int:
        return self._addresses[name]

    def share(self, source: str, target: str) -> None:
        self._give(target, self._addresses[source])

    def copy(self, source: str, target: str) -> None:
        if source in self._addresses:
            self._give(target, self._arena.take_copy(self._addresses[source], self._size))

    def move(self, source: str, target: str) -> None:
        if source in self._addresses:
            self._addresses[target] = self._addresses.pop(source)

    def drop(self, name: str) -> None:
        if (address := self._addresses.pop(name, None)) is not None:
            self._holders[address] -= 1
            if not self._holders[address]:
                del self._holders[address]
                self._arena.free(address)

    def _give(self, name: str, address: int) -> None:
        self._holders[address] += 1
        self.drop(name)
        self._addresses[name] = address
