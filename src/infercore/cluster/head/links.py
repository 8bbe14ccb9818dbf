"""What the head node knows of the links between machines. Only those that a plan wants are measured."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import combinations, permutations

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError
from infercore.cluster.group import probe
from infercore.cluster.head.member import Member
from infercore.cluster.head.remote import Remote
from infercore.cluster.net.trust import Trust
from infercore.partitioning import Link
from infercore.partitioning.problem import HEAD

logger = logging.getLogger(__name__)

RETRY_S = 10
"""How long a link that failed is left alone."""

_OPTIMISM = 10  # how much better than gRPC's a group's link is taken to be, so that it is worth measuring


class _Measurements(ABC):
    def __init__(self, retry_seconds: float) -> None:
        self._retry_seconds = retry_seconds
        self._measured: dict[tuple[Member, Remote], tuple[str, Link]] = {}
        self._failed: dict[tuple[Member, Remote], tuple[float, str]] = {}

    @property
    def faults(self) -> list[str]:
        """Why each link that failed did."""
        return [fault for _, fault in self._failed.values()]

    def address(self, sender: Member, receiver: Remote) -> str | None:
        """Where `sender` reaches `receiver`, if that is known."""
        known = self._measured.get((sender, receiver))
        return None if known is None else known[0]

    def forget(self, *senders: Member) -> None:
        self._measured = {pair: known for pair, known in self._measured.items() if pair[0] not in senders}

    async def measure(self, sender: Member, receiver: Remote) -> None:
        try:
            self._measured[sender, receiver] = await self._time(sender, receiver)
        except NodeError as error:
            if sender.fault:
                raise
            self._failed[sender, receiver] = time.monotonic(), f"{sender.name} cannot reach {receiver.name}. {error}"
            logger.debug("%s", self._failed[sender, receiver][1])

    def expire(self) -> None:
        """Forget members that have ended, and give failed links another chance."""
        oldest = time.monotonic() - self._retry_seconds
        self._failed = {pair: each for pair, each in self._failed.items() if each[0] > oldest and not pair[1].fault}
        self._measured = {pair: known for pair, known in self._measured.items() if not (pair[0].fault or pair[1].fault)}

    @abstractmethod
    async def _time(self, sender: Member, receiver: Remote) -> tuple[str, Link]: ...


class Links(_Measurements):
    """Those from one stage to the next."""

    def __init__(self) -> None:
        super().__init__(RETRY_S)

    def table(self, nodes: Sequence[Remote]) -> dict[tuple[int, int], Link]:
        """`Problem.links`, with nodes counted from 1. An unmeasured link counts as the worse of its ends' own."""
        table = {}
        for index, node in enumerate(nodes, 1):
            table[HEAD, index] = table[index, HEAD] = node.link
        for (first, sender), (second, receiver) in permutations(enumerate(nodes, 1), 2):
            if known := self._measured.get((sender, receiver)):
                table[first, second] = known[1]
            elif (sender, receiver) not in self._failed:
                table[first, second] = _worse(sender, receiver)
        return table

    async def _time(self, sender: Member, receiver: Remote) -> tuple[str, Link]:
        assert isinstance(sender, Remote)
        return await sender.measure(receiver)


class GroupLinks(_Measurements):
    """Those within a group, each from the earlier member to the later."""

    def __init__(self, trust: Trust | None, retry_seconds: float) -> None:
        super().__init__(retry_seconds)
        self._trust = trust

    def worst_of(self, members: Sequence[Member]) -> Link:
        """Return the worst latency and bandwidth that were measured among these."""
        return Link.worst(self.table(members, guesses=False).values())

    def table(self, members: Sequence[Member | None], *, guesses: bool) -> dict[tuple[int, int], Link]:
        """`Grouping.links`. Unless it `guesses`, it has only those that are measured."""
        table = {}
        for (first, sender), (second, receiver) in combinations(enumerate(members), 2):
            if sender is None or not isinstance(receiver, Remote):
                continue
            if known := self._measured.get((sender, receiver)):
                table[first, second] = known[1]
            elif guesses and (sender, receiver) not in self._failed:
                slow = _worse(sender, receiver)
                table[first, second] = Link(slow.latency / _OPTIMISM, slow.bandwidth * _OPTIMISM)
        return table

    async def _time(self, sender: Member, receiver: Remote) -> tuple[str, Link]:
        if isinstance(sender, Remote):
            return await sender.measure(receiver, for_group=True)
        return str(receiver.address), await tasks.detached(probe.measure, receiver.group_address, self._trust)


def _worse(*ends: Member) -> Link:
    return Link.worst([end.link for end in ends if isinstance(end, Remote)])
