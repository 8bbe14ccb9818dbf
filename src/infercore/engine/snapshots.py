"""Checks rows against a cache that cannot be cut anywhere. It holds positions, and the engine holds the state."""

from collections.abc import Sequence

from infercore.contract import CacheLayout, EngineError, Row

_UNKNOWN = -1


class Snapshots:
    """A row that started anywhere else would silently continue from the wrong state."""

    def __init__(self, layout: CacheLayout) -> None:
        self.are_needed = layout.trimmable_length is not None
        self._layout = layout
        self._saved: dict[str, int] = {}
        self._states: dict[str, int] = {}  # the position of each sequence that can no longer be cut

    def begin(self, rows: Sequence[Row]) -> None:
        """Raise an EngineError unless each row has the state at its start. Until `finish`, their state is unknown."""
        for row in rows:
            if row.restore is not None:
                self.require(row.restore, row.start)
            elif row.start and self._states.get(row.sequence_id, row.start) != row.start:
                raise EngineError(f"Sequence {row.sequence_id} can go back to {row.start} only by a snapshot.")
            if row.save is not None and (row.save in self._saved or not row.start):
                raise EngineError(f"A snapshot needs a new name and a position above 0, unlike {row.save}.")
        for row in rows:
            self.lose(row.sequence_id)
            if row.save is not None:
                self._saved[row.save] = _UNKNOWN

    def finish(self, rows: Sequence[Row]) -> None:
        for row in rows:
            if row.save is not None:
                self._saved[row.save] = row.start
            self.reach(row.sequence_id, row.start + row.length)

    def reach(self, sequence_id: str, position: int) -> None:
        """A sequence now has the state at `position`."""
        if self._layout.is_trimmable(position):
            self._states.pop(sequence_id, None)
        else:
            self._states[sequence_id] = position

    def lose(self, sequence_id: str) -> None:
        """A sequence's state is about to be overwritten, or no longer goes with its positions."""
        if self.are_needed:
            self._states[sequence_id] = _UNKNOWN

    def require(self, name: str, position: int) -> None:
        if self._saved.get(name) != position:
            raise EngineError(f"There is no snapshot {name} at position {position}.")

    def fork(self, source: str, target: str) -> None:
        if source in self._states:
            self._states[target] = self._states[source]

    def forget(self, name: str) -> bool:
        """Forget a sequence or a snapshot, and return whether it was a snapshot."""
        self._states.pop(name, None)
        return self._saved.pop(name, None) is not None
