"""What the head node knows of the links between nodes. Only those that a plan wants are measured."""

import time
from collections.abc import Sequence
from itertools import permutations

from infercore.cluster.head.member import Member
from infercore.cluster.head.remote import Remote
from infercore.partitioning import Link
from infercore.partitioning.problem import HEAD

RETRY_S = 10
"""How long a link that failed is left alone."""


class Links:
    def __init__(self) -> None:
        self._measured: dict[tuple[Remote, Remote], tuple[str, Link]] = {}
        self._failed: dict[tuple[Remote, Remote], float] = {}

    @property
    def any_failed(self) -> bool:
        return bool(self._failed)

    def address(self, sender: Remote, receiver: Remote) -> str | None:
        """Where `sender` reaches `receiver`, if that is known."""
        known = self._measured.get((sender, receiver))
        return None if known is None else known[0]

    def forget(self, sender: Member) -> None:
        self._measured = {pair: known for pair, known in self._measured.items() if pair[0] is not sender}

    async def measure(self, sender: Remote, receiver: Remote) -> None:
        if known := await sender.measure(receiver):
            self._measured[sender, receiver] = known
        else:
            self._failed[sender, receiver] = time.monotonic()

    def expire(self) -> None:
        """Forget members that have ended, and give failed links another chance."""
        now = time.monotonic()
        self._failed = {pair: when for pair, when in self._failed.items() if now - when < RETRY_S}
        self._measured = {pair: known for pair, known in self._measured.items() if not (pair[0].fault or pair[1].fault)}

    def table(self, nodes: Sequence[Remote]) -> dict[tuple[int, int], Link]:
        """`Problem.links`, with nodes counted from 1. An unmeasured link counts as the worse of its ends' own."""
        table = {}
        for index, node in enumerate(nodes, 1):
            table[HEAD, index] = table[index, HEAD] = node.link
        for (first, sender), (second, receiver) in permutations(enumerate(nodes, 1), 2):
            if known := self._measured.get((sender, receiver)):
                table[first, second] = known[1]
            elif (sender, receiver) not in self._failed:
                ends = sender.link, receiver.link
                table[first, second] = Link(max(end.latency for end in ends), min(end.bandwidth for end in ends))
        return table
