"""Keeps in touch with every node that the head node knows of, and says which can take a stage now."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError, plain
from infercore.cluster.head.member import Member, rest_after
from infercore.cluster.head.remote import Remote
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.dialing import Connection, Dialer
from infercore.cluster.net.trust import require_token
from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.steps import Bounds
from infercore.cluster.worker import MAX_STAGES
from infercore.partitioning import Link
from infercore.runtime.events import listed
from infercore.runtime.stage import LOCAL

logger = logging.getLogger(__name__)

MAX_PEERS = MAX_STAGES - 1

_RETRY_AFTER_REFUSAL_S, _RETRY_AFTER_SILENCE_S = 5, 0.5
_DISCOVERY_S = 2
_TICK_S = 0.05


@dataclass(eq=False)
class Peer:
    """Somewhere that a node may be.

    Attributes:
        node_id: Of the node that last answered there. Another peer may lead to the same one.
        fault: Why the last attempt failed or ended.
        is_joining: Whether a node there has answered, and is considering the job.
    """

    addresses: tuple[Address, ...]
    name: str = ""
    node_id: str | None = None
    fault: Exception | None = None
    is_joining: bool = False
    services: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return self.name or str(self.addresses[0])

    @property
    def label(self) -> str:
        return f"{self.name} at {self.addresses[0]}" if self.name else str(self)

    @property
    def state(self) -> str:
        """A node that has refused is asked again and again. It is not joining until it says something else."""
        has_refused = self.fault is not None and not isinstance(self.fault, LinkError)
        return "joining" if self.is_joining and not has_refused else "absent"

    @property
    def reason(self) -> str:
        """Why it is not a member."""
        return "It is joining." if self.state == "joining" else str(self.fault or "It has not answered yet.")


class Roster:
    """With `looks_only`, it asks each node for its offer and takes none of them.

    Attributes:
        members: By their ids.
        changed: Is set when one comes or goes.
        report: Is given each member that comes, and each that goes, which then has a fault.
    """

    def __init__(
        self,
        dialer: Dialer,
        job: pb.Job,
        bounds: Bounds,
        weight_server: WeightServer | None,
        *,
        looks_only: bool = False,
    ) -> None:
        self.members: dict[str, Remote] = {}
        self.static: list[Peer] = []
        self.changed = asyncio.Event()
        self.report: Callable[[Member], None] = lambda _: None
        self._dialer, self._job, self._bounds, self._weight_server = dialer, job, bounds, weight_server
        self._looks_only = looks_only
        self._found: dict[tuple[Address, ...], Peer] = {}
        self._claims: dict[str, Remote] = {}  # members, and those that are joining
        self._faults: dict[str, tuple[int, float]] = {}  # how often each node's engine has failed, and when it last did
        self._tasks: set[asyncio.Task[None]] = set()
        self.discovers = False

    def open(self, peers: Sequence[Address], *, discover: bool) -> None:
        self.static = [Peer((address,)) for address in peers]
        self._tasks.update(asyncio.create_task(self._keep(peer)) for peer in self.static)
        if discover:
            from infercore.cluster.net.discovery import browse

            self.discovers = True
            self._tasks.add(asyncio.create_task(browse(require_token(self._dialer.trust).cluster_id, self._on_found)))

    async def close(self) -> None:
        await tasks.stop(self._tasks)

    @property
    def absent(self) -> list[Peer]:
        return [peer for peer in (*self.static, *self._found.values()) if peer.node_id not in self.members]

    def in_order(self) -> list[Remote | Peer]:
        """The static peers as they were given, each as a member if it is one, and then the other members by name."""
        named = [self.members.get(peer.node_id or "", peer) for peer in self.static]
        return [*named, *sorted(set(self.members.values()) - set(named), key=lambda member: member.name)]

    async def settle(self, patience: float) -> None:
        """Wait for nodes that are joining, and up to `patience` seconds for static peers that are not there yet."""
        started = time.monotonic()

        def is_due(peer: Peer) -> bool:
            is_late = peer in self.static and isinstance(peer.fault, LinkError) and waited < patience
            return peer.is_joining or peer.fault is None or is_late

        while (waited := time.monotonic() - started) < _DISCOVERY_S * self.discovers or any(map(is_due, self.absent)):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_S)

    def _on_found(self, service: str, addresses: tuple[Address, ...]) -> None:
        for peer in self._found.values():
            peer.services.discard(service)
        if addresses and addresses not in self._found and len(self._found) + len(self.static) < MAX_PEERS:
            self._found[addresses] = peer = Peer(addresses)
            self._tasks.add(task := asyncio.create_task(self._keep(peer)))
            task.add_done_callback(self._tasks.discard)
        if addresses in self._found:
            self._found[addresses].services.add(service)

    async def _keep(self, peer: Peer) -> None:
        while peer in self.static or peer.services:
            try:
                addresses = [each for address in peer.addresses for each in await address.resolve()]
                connection, link = await self._dialer.fastest(addresses)
                try:
                    await self._hold(peer, connection, link)
                finally:
                    peer.is_joining = False
                    await connection.close()
            except NodeError as error:
                if str(error) != str(peer.fault):
                    level = logging.INFO if isinstance(error, LinkError) else logging.WARNING
                    logger.log(level, "%s is not in the cluster. %s", peer, error)
                peer.fault = error
            await asyncio.sleep(_RETRY_AFTER_SILENCE_S if isinstance(peer.fault, LinkError) else _RETRY_AFTER_REFUSAL_S)
        del self._found[peer.addresses]

    async def _hold(self, peer: Peer, connection: Connection, link: Link) -> None:
        """Return once the node has been a member and is one no longer. Raise if it never became one."""
        if peer.node_id != connection.node.id:
            peer.node_id, peer.fault = connection.node.id, None
        faults, when = self._faults.get(peer.node_id, (0, 0))  # a node that is started again has a new id
        if faults and peer.fault and time.monotonic() - when < rest_after(faults):
            return
        peer.is_joining = True
        if twin := self._claims.get(peer.node_id):
            with suppress(NodeError):
                await twin.ended()
            peer.fault = twin.fault
            return
        peer.name = self._unique_name(connection.node)
        member = self._claims[peer.node_id] = Remote(peer.name, connection, link, self._job, self._bounds, self._on_end)

        def joined() -> None:
            self.members[member.id], peer.is_joining, peer.fault = member, False, None
            self.changed.set()
            self.report(member)
            logger.info("%s is here, at %s, with the %s engine.", member.name, member.address, member.offer.engine)

        try:
            if self._looks_only:
                await member.describe()
                joined()
                await asyncio.Future()
            await member.attach(self._weight_server, self._dialer, joined)
        except NodeError as error:
            had_joined = member.id in self.members
            member.end(error)
            if not had_joined and member.fault is error:
                raise

    def _on_end(self, member: Member) -> None:
        assert isinstance(member, Remote)
        del self._claims[member.id]
        if self.members.pop(member.id, None):
            logger.warning("%s is out of the cluster. %s", member.name, member.fault)
            if not isinstance(member.fault, LinkError):
                self._faults[member.id] = self._faults.get(member.id, (0, 0))[0] + 1, time.monotonic()
            for peer in self.absent:
                if peer.node_id == member.id:
                    peer.fault = member.fault
            self.changed.set()
            self.report(member)

    def _unique_name(self, node: pb.Greeting) -> str:
        name = plain(node.name)[:100]
        is_taken = name in (LOCAL, "", *(member.name for member in self._claims.values()))
        return f"{name}#{plain(node.id)[:6]}" if is_taken else name


def waiting_for(peers: Sequence[Peer]) -> str:
    """Say why they are absent: each reason once, with the first few peers that it is true of."""
    labels: dict[str, list[str]] = {}
    for peer in peers:
        labels.setdefault(peer.reason, []).append(peer.label)
    return " ".join(f"Waiting for {listed(each)}. {reason}" for reason, each in labels.items())
