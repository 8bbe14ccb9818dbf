"""A node, from the head node's end of the link."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError, plain
from infercore.cluster.head.member import Listener, Member
from infercore.cluster.net.addresses import MAX_ADDRESSES
from infercore.cluster.net.dialing import CALL_PATIENCE_S, Connection, Dialer
from infercore.cluster.net.transport import CLOSED, SILENT, explained, messages, send_all
from infercore.cluster.step import Step
from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import facts, steps
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import Capabilities, Shard
from infercore.partitioning import Link
from infercore.plugins.survey import Offer
from infercore.runtime.stage import LOCAL

logger = logging.getLogger(__name__)

_REPORT_PATIENCE_S = 10


class Remote(Member):
    """`link` is the one between it and the head node."""

    def __init__(
        self,
        name: str,
        connection: Connection,
        link: Link,
        job: pb.Job,
        bounds: steps.Bounds,
        on_end: Callable[[Member], None],
    ) -> None:
        super().__init__(name, on_end)
        self.id, self.address, self.link = connection.node.id, connection.address, link
        self.group_address = connection.group_address
        self._addresses = list(dict.fromkeys([str(self.address), *connection.node.addresses]))[:MAX_ADDRESSES]
        self._stub, self._job, self._bounds = connection.stub, job, bounds
        self._key = secrets.token_hex(16)
        self._metadata = [(facts.SESSION_KEY, self._key)]
        self._outbox: asyncio.Queue[pb.ToNode] = asyncio.Queue()
        self._listener: Listener | None = None

    @property
    def label(self) -> str:
        return f"{self.name} at {self.address}"

    async def describe(self) -> None:
        """Learn its offer, and ask nothing of it."""
        self.offer = await self._survey()

    async def attach(self, weight_server: WeightServer | None, dialer: Dialer, joined: Callable[[], None]) -> None:
        """Have it take the job, call `joined`, and keep the link until the member ends or this raises why."""
        with explained():
            call = self._stub.Attach(metadata=self._metadata)
            reports = messages(call)
            self._outbox.put_nowait(pb.ToNode(job=self._job))

            async def follow() -> None:
                first = await tasks.first_of(_next(reports), _too_slow())
                self.offer = facts.decode_offer(first.offer, self._bounds.n_layers)
                joined()
                supply = [] if weight_server is None else [self._supply(weight_server, dialer)]
                await tasks.first_of(self._listen(reports), *supply)

            await tasks.first_of(self._until_ended(), follow(), send_all(self._outbox, call))

    async def measure(self, other: "Remote", *, for_group: bool = False) -> tuple[str, Link]:
        """Return the address at which this node best reaches `other`, with that link, or raise a NodeError."""

        async def ask() -> tuple[str, Link] | NodeError:
            try:
                with explained():
                    path = await self._stub.Measure(
                        pb.Whereabouts(id=other.id, addresses=other._addresses, for_group=for_group)
                    )
            except LinkError:
                raise
            except NodeError as error:
                return error  # which must not end this member
            return path.address, facts.decode_link(path)

        if isinstance(result := await self._guarded(ask()), NodeError):
            raise result
        return result

    def wiring(self, epoch: int, address: str) -> pb.Wiring:
        """Return what another node needs to call it at this address."""
        return pb.Wiring(epoch=epoch, next_id=self.id, next_session=self._key, next_address=address)

    async def connect(self, epoch: int, listener: Listener, onward: "tuple[Remote, str] | None") -> None:
        """`onward` is the next stage, with the address at which this node reaches it."""
        self._listener = listener
        wiring = pb.Wiring(epoch=epoch) if onward is None else onward[0].wiring(epoch, onward[1])
        await self._guarded(self._call(self._stub.Connect, wiring))

    async def finished(self) -> int:
        reply: pb.Finished = await self._guarded(self._call(self._stub.Report, pb.Nothing(), _REPORT_PATIENCE_S))
        return reply.step

    def send(self, step: Step) -> None:
        self._outbox.put_nowait(pb.ToNode(step=steps.encode(step, LOCAL)))

    def disband(self, epoch: int) -> None:
        self._outbox.put_nowait(pb.ToNode(disband=epoch))

    async def _join(self, wiring: pb.GroupWiring, listener: Listener) -> None:
        self._listener = listener
        await self._call(self._stub.Join, wiring)

    async def _load(self, shard: Shard, in_group: bool) -> Capabilities:
        return facts.decode_capabilities(await self._call(self._stub.Load, _layers(shard, in_group)))

    async def _unload(self) -> None:
        await self._call(self._stub.Unload, pb.Nothing())

    async def _fetch(self, shard: Shard) -> None:
        await self._call(self._stub.Fetch, _layers(shard))

    async def _survey(self) -> Offer:
        offer = await self._call(self._stub.Describe, self._job, CALL_PATIENCE_S)
        return facts.decode_offer(offer, self._bounds.n_layers)

    async def _call(self, method: Callable[..., Awaitable[Any]], request: object, patience: float | None = None) -> Any:
        with explained():
            return await method(request, metadata=self._metadata, timeout=patience)

    async def _until_ended(self) -> None:
        await self._ended.wait()

    async def _listen(self, reports: AsyncIterator[pb.ToHead]) -> None:
        async for report in reports:
            match report.WhichOneof("kind"):
                case "step" if self._listener is not None:
                    self._listener.deliver(steps.decode(report.step, self._bounds, f"The head, by {self.name},"))
                case "link_lost" if self._listener is not None:
                    self._listener.link_lost(self, report.link_lost)
                case "activity":
                    self.activity = plain(report.activity)
                    if self.activity:
                        logger.info("%s is %s.", self.name, self.activity)
                case "fault":
                    raise NodeError(plain(report.fault))
                case "leaving":
                    raise LinkError("It has left.")
        raise LinkError(CLOSED)

    async def _supply(self, weight_server: WeightServer, dialer: Dialer) -> None:
        # On a connection of its own, so that a step never queues behind weights.
        connection = await dialer.connect(self.address, self.id)
        try:
            call = connection.stub.Supply(metadata=self._metadata)
            async for wanted in messages(call):
                await call.write(await tasks.detached(weight_server.piece, wanted))
        finally:
            await connection.close()
        raise LinkError(CLOSED)


def _layers(shard: Shard, in_group: bool = False) -> pb.Layers:
    return pb.Layers(start=shard.start_layer, end=shard.end_layer, in_group=in_group)


async def _next(reports: AsyncIterator[pb.ToHead]) -> pb.ToHead:
    if (report := await anext(reports, None)) is None:
        raise LinkError(CLOSED)
    return report


async def _too_slow() -> NoReturn:
    await asyncio.sleep(CALL_PATIENCE_S)
    raise LinkError(SILENT)
