"""A replica's event log: what has happened to its machines and its answers."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

_KEPT = 50
_NAMED = 3


class Events:
    """The latest events, oldest first, as `GET /cluster` has them.

    Attributes:
        failed: How many answers have been failed since the start.
    """

    def __init__(self) -> None:
        self.failed = 0
        self._events: deque[dict[str, Any]] = deque(maxlen=_KEPT)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self._events)

    def add(self, kind: str, text: str, nodes: Sequence[str] = ()) -> None:
        """`nodes` has the names of those that caused it."""
        self._events.append({"time": time.time(), "kind": kind, "text": text, "nodes": list(nodes)})

    def add_failed(self, answers: int, reason: str) -> None:
        if answers:
            self.failed += answers
            self.add("error", f"{counted(answers, 'answer')} failed. {reason}")

    def add_moved(self, answers: int) -> None:
        if answers:
            self.add("move", f"{counted(answers, 'answer')} moved to another replica.")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str]) -> str:
    """Join the first few, and count the rest."""
    *first, last = [*names[:_NAMED], f"{len(names) - _NAMED} more"] if len(names) > _NAMED else names
    return f"{', '.join(first)} and {last}" if first else last
