"""Tensor parallelism: several members share each layer of one stage."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


class Collective(Protocol):
    """Carries bytes between a group's members. Each makes the same calls in the same order, on its engine's thread.

    A call raises an EngineError if another member's step has failed, and an UnavailableError once the group is broken.
    """

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        """Send this member's part to all the others, and fill in theirs. `parts` are in the order of the ranks."""

    def gather(self, parts: Sequence[memoryview]) -> None:
        """The same, but only the leader receives."""

    def broadcast(self, data: memoryview) -> None:
        """Give every member the leader's `data`."""

    def on_break(self, callback: Callable[[], object]) -> None:
        """Have any thread call this when the group breaks, for an engine that waits on links of its own."""


@dataclass(frozen=True)
class Group:
    """One member's place in a group. All get the same batches, and only the leader's results are used.

    Attributes:
        rank: The index of this member. That of the leader is 0.
        shares: Each member's part of the weights, as a ratio of whole numbers.
    """

    rank: int
    shares: tuple[int, ...]
    collective: Collective

    @property
    def size(self) -> int:
        return len(self.shares)
