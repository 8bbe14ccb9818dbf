"""The calls that a node answers. wire/node.proto describes them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeAlias, TypeVar

import grpc

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError, plain
from infercore.cluster.group import probe
from infercore.cluster.group.sockets import GroupListener
from infercore.cluster.net.addresses import MAX_ADDRESSES, Address, reachable_at
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.net.transport import messages, send_all
from infercore.cluster.node.admission import AcceptedJob, JobAcceptor
from infercore.cluster.node.session import Session
from infercore.cluster.wire import facts
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import InfercoreError
from infercore.plugins.survey import survey

logger = logging.getLogger(__name__)

_CLOSING_PATIENCE_S = 3

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_Reply = TypeVar("_Reply")
_Method: TypeAlias = "Callable[[Service, Any, _Context], Awaitable[_Reply]]"


@dataclass(frozen=True)
class _Lease:
    """Setting `ended` ends it."""

    key: str
    job: pb.Job
    accepted: AcceptedJob
    offer: pb.Offer
    session: Session
    ended: asyncio.Event = field(default_factory=asyncio.Event)


def _refusing(method: "_Method[_Reply]") -> "_Method[_Reply]":
    """Send an error that is meant for the user to the caller, as a refusal."""

    @wraps(method)
    async def call(service: "Service", request: Any, context: _Context) -> _Reply:
        try:
            return await method(service, request, context)
        except (InfercoreError, OSError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, plain(str(error)))

    return call


class Service:
    """Works for one head at a time. The same head may take over from itself, as after a partition."""

    def __init__(self, acceptor: JobAcceptor, dialer: Dialer, listening: Address, groups: GroupListener) -> None:
        self._acceptor, self._dialer, self._listening, self._groups = acceptor, dialer, listening, groups
        self._lease: _Lease | None = None
        self._closing: asyncio.Task[None] | None = None
        self._admitting = asyncio.Lock()
        self._last_refusal = ""
        self._described: tuple[pb.Job, AcceptedJob] | None = None

    async def leave(self) -> None:
        """Tell the head node, so that it moves on at once, and wait until it has hung up."""
        await self._admitting.acquire()  # for good
        if (lease := self._lease) is not None:
            lease.session.outbox.put_nowait(pb.ToHead(leaving=pb.Nothing()))
            await lease.ended.wait()

    async def closed(self) -> None:
        """Wait until the last head node's engine has been freed."""
        if self._closing is not None:
            await asyncio.shield(self._closing)

    async def Greet(self, request: pb.Greeting, context: _Context) -> pb.Greeting:
        greeting = pb.Greeting(addresses=map(str, reachable_at(self._listening)), group_port=self._groups.port)
        greeting.MergeFrom(self._dialer.greeting)
        return greeting

    async def Swallow(self, request: pb.Padding, context: _Context) -> pb.Nothing:
        return pb.Nothing()

    @_refusing
    async def Measure(self, request: pb.Whereabouts, context: _Context) -> pb.Path:
        addresses = [Address.parse(text) for text in request.addresses[:MAX_ADDRESSES]]
        connection, link = await self._dialer.fastest(addresses, request.id)
        await connection.close()
        if request.for_group:
            link = await tasks.detached(probe.measure, connection.group_address, self._dialer.trust)
        return pb.Path(address=str(connection.address), latency=link.latency, bandwidth=link.bandwidth)

    @_refusing
    async def Describe(self, request: pb.Job, context: _Context) -> pb.Offer:
        async with self._admitting:
            if self._lease is None:
                if self._described is not None and self._described[0] == request:
                    return await self._offer(self._described[1])  # at once, since a group's members are timed together
                accepted, offer = await self._consider(request)
                self._described = request, accepted
                return offer
            request.head.CopyFrom(self._lease.job.head)
            if request != self._lease.job:  # its free memory now would say nothing of another job
                raise self._busy(self._lease)
            return (
                self._lease.offer if self._lease.session.worker.is_loaded else await self._offer(self._lease.accepted)
            )

    @_refusing
    async def Attach(self, _: object, context: _Context) -> None:
        orders = messages(context)
        if (first := await anext(orders, None)) is None:
            return
        lease = await self._admit(first.job, _key(context))

        async def obey() -> None:
            async for order in orders:
                if order.HasField("disband"):
                    lease.session.disband(order.disband)
                else:
                    lease.session.receive(order.step)

        try:
            lease.session.outbox.put_nowait(pb.ToHead(offer=lease.offer))
            await self._during(lease, obey(), send_all(lease.session.outbox, context))
        finally:
            self._end(lease)

    @_refusing
    async def Supply(self, _: object, context: _Context) -> None:
        lease = self._held(context)
        await self._during(lease, lease.session.head_origin.serve(context))

    @_refusing
    async def Fetch(self, request: pb.Layers, context: _Context) -> pb.Nothing:
        await self._held(context).session.fetch(request)
        return pb.Nothing()

    @_refusing
    async def Join(self, request: pb.GroupWiring, context: _Context) -> pb.Nothing:
        await self._held(context).session.join(request, self._groups)
        return pb.Nothing()

    @_refusing
    async def Load(self, request: pb.Layers, context: _Context) -> pb.Capabilities:
        return facts.encode_capabilities(await self._held(context).session.load(request), self._acceptor.processors)

    @_refusing
    async def Unload(self, request: pb.Nothing, context: _Context) -> pb.Nothing:
        await self._held(context).session.unload()
        return pb.Nothing()

    @_refusing
    async def Connect(self, request: pb.Wiring, context: _Context) -> pb.Nothing:
        await self._held(context).session.connect(request)
        return pb.Nothing()

    @_refusing
    async def Forward(self, _: object, context: _Context) -> None:
        lease = self._held(context)

        async def receive() -> None:
            await context.write(pb.Nothing())
            async for step in messages(context):
                lease.session.receive(step)

        await self._during(lease, receive())

    @_refusing
    async def Report(self, request: pb.Nothing, context: _Context) -> pb.Finished:
        return pb.Finished(step=self._held(context).session.worker.finished)

    async def _admit(self, job: pb.Job, key: str) -> _Lease:
        async with self._admitting:
            if self._lease is not None:
                if self._lease.job.head.id != job.head.id:
                    raise self._busy(self._lease)
                self._end(self._lease)
            accepted, offer = await self._consider(job)
            logger.info(
                "Working for %s on %s, with the %s engine.", plain(job.head.name), plain(job.model), offer.engine
            )
            self._lease, self._last_refusal = _Lease(key, job, accepted, offer, Session(accepted, self._dialer)), ""
            return self._lease

    async def _consider(self, job: pb.Job) -> tuple[AcceptedJob, pb.Offer]:
        try:
            await asyncio.wait_for(self.closed(), _CLOSING_PATIENCE_S)  # its memory counts again
        except asyncio.TimeoutError:
            raise NodeError("It is still finishing work for its last head.") from None
        try:
            facts.check_protocol(job.head, self._dialer.greeting)
            accepted = await asyncio.to_thread(self._acceptor.consider, job)
            return accepted, await self._offer(accepted)
        except InfercoreError as error:
            if str(error) != self._last_refusal:  # the head node will keep asking
                self._last_refusal = str(error)
                logger.warning("Refused a job from %s. %s", plain(job.head.name), plain(str(error)))
            raise

    async def _offer(self, accepted: AcceptedJob) -> pb.Offer:
        return facts.encode_offer(await survey(accepted.spec, accepted.model_config, self._acceptor.device_config))

    def _end(self, lease: _Lease) -> None:
        async def close() -> None:
            await lease.session.close()
            logger.info("No longer working for %s. The layers and their caches are freed.", plain(lease.job.head.name))

        if lease is self._lease:
            lease.ended.set()
            self._lease, self._closing = None, asyncio.create_task(close())

    def _held(self, context: _Context) -> _Lease:
        if self._lease is None or self._lease.key != _key(context):
            raise NodeError("It is not working for this head.")
        return self._lease

    @staticmethod
    def _busy(lease: _Lease) -> NodeError:
        return NodeError(f"It is working for another head, on {plain(lease.job.head.name)}.")

    @staticmethod
    async def _during(lease: _Lease, *work: Any) -> None:
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # the caller has gone
            await tasks.first_of(lease.ended.wait(), *work)


def _key(context: _Context) -> str:
    return next((str(value) for name, value in context.invocation_metadata() or () if name == facts.SESSION_KEY), "")
