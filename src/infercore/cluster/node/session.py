"""A node's work for one head, from the moment that it attaches until it goes away."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from infercore.cluster.errors import NodeError, plain
from infercore.cluster.group.joining import join
from infercore.cluster.group.mesh import Mesh
from infercore.cluster.group.sockets import GroupListener
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.node.admission import AcceptedJob
from infercore.cluster.node.membership import Membership
from infercore.cluster.node.onward import Onward
from infercore.cluster.step import Step
from infercore.cluster.weights.origins import HeadOrigin
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire import steps
from infercore.cluster.worker import Worker
from infercore.contract import Capabilities, InfercoreError, Shard

logger = logging.getLogger(__name__)


class Session:
    """Closing it frees the engine, and with it every cache.

    Attributes:
        outbox: What is to be sent to the head node.
    """

    def __init__(self, accepted: AcceptedJob, dialer: Dialer) -> None:
        self._accepted, self._dialer, self._name = accepted, dialer, dialer.greeting.name
        self.outbox: asyncio.Queue[pb.ToHead] = asyncio.Queue()
        self.head_origin = HeadOrigin()
        self.worker = Worker(self._name, accepted.spec, accepted.config, accepted.bounds.vocab_size)
        self._onward: Onward | None = None
        self._membership: Membership | None = None

    def receive(self, message: pb.Step) -> None:
        self.worker.put(self._decode(message))

    async def join(self, wiring: pb.GroupWiring, listener: GroupListener) -> None:
        loop = asyncio.get_running_loop()

        def on_break() -> None:
            report = pb.ToHead(fault=plain(mesh.fault)) if mesh.fault else pb.ToHead(link_lost=wiring.epoch)
            loop.call_soon_threadsafe(self.outbox.put_nowait, report)

        await self._leave_group()
        if not self._accepted.spec.tensor_parallel:
            raise NodeError(f"The {self._accepted.spec.name} engine cannot be a member of a group.")
        mesh = await join(wiring, self._dialer.trust, listener)
        mesh.on_break(on_break)
        self._membership = Membership(wiring.epoch, mesh)
        await self._membership.watch(wiring, self._dialer)

    def disband(self, epoch: int) -> None:
        if self._membership is not None and self._membership.epoch == epoch:
            self._membership.mesh.close()

    async def fetch(self, layers: pb.Layers) -> Shard:
        shard = Shard(self._accepted.config.model_id, layers.start, layers.end, self._accepted.n_layers)
        if self._accepted.fetcher is not None:
            with self._busy():
                await self._accepted.fetcher.fetch(shard, self.head_origin, self._tell)
        return shard

    async def load(self, layers: pb.Layers) -> Capabilities:
        await self._disconnect()
        if not layers.in_group:
            await self._leave_group()
            return await self._load(layers, None)
        if (membership := self._membership) is None:
            raise NodeError("It has joined no group.")
        capabilities = await self._load(layers, membership.mesh)
        if membership.mesh.group.rank:
            membership.follow(self.worker, self._decode)
        return capabilities

    async def unload(self) -> None:
        await self._disconnect()
        await self._leave_group()
        await self.worker.unload()

    async def connect(self, wiring: pb.Wiring) -> None:
        """If the next stage cannot be reached, the head node hears of it as it would of a link that broke later."""

        def on_loss() -> None:
            self.outbox.put_nowait(pb.ToHead(link_lost=wiring.epoch))

        await self._disconnect()
        if not wiring.next_id:
            await self.worker.begin(
                wiring.epoch, lambda step: self.outbox.put_nowait(pb.ToHead(step=self._encode(step)))
            )
            return
        try:
            self._onward = onward = await Onward.open(self._dialer, wiring, on_loss)
        except NodeError as error:
            logger.warning("The next stage cannot be reached. %s", error)
            on_loss()
        else:
            await self.worker.begin(wiring.epoch, lambda step: onward.outbox.put_nowait(self._encode(step)))

    async def close(self) -> None:
        await self._disconnect()
        await self._leave_group()
        await self.worker.close()

    async def _load(self, layers: pb.Layers, mesh: Mesh | None) -> Capabilities:
        shard = await self.fetch(layers)
        with self._busy():
            self._tell(f"loading layers {shard.start_layer} to {shard.end_layer}")
            try:
                return await self.worker.load(shard, mesh)
            except InfercoreError:  # perhaps for a damaged tensor
                fetcher = self._accepted.fetcher
                if fetcher is None or not await fetcher.fetch(shard, self.head_origin, self._tell, verify=True):
                    raise
            return await self.worker.load(shard, mesh)

    async def _leave_group(self) -> None:
        membership, self._membership = self._membership, None
        if membership is not None:
            await membership.close()

    async def _disconnect(self) -> None:
        onward, self._onward = self._onward, None
        if onward is not None:
            await onward.close()

    def _decode(self, message: pb.Step) -> Step:
        return steps.decode(message, self._accepted.bounds, self._name)

    def _encode(self, step: Step) -> pb.Step:
        return steps.encode(step, self._name)

    def _tell(self, activity: str) -> None:
        logger.info("Now %s.", activity)
        self.outbox.put_nowait(pb.ToHead(activity=activity))

    @contextmanager
    def _busy(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.outbox.put_nowait(pb.ToHead(activity=""))
