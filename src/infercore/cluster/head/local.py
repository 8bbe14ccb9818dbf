"""The head node's own stage, which steps reach with no socket."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError
from infercore.cluster.group.joining import join
from infercore.cluster.group.mesh import Mesh
from infercore.cluster.head.member import Listener, Member
from infercore.cluster.net.trust import Trust
from infercore.cluster.step import Step
from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.worker import Worker
from infercore.contract import Capabilities, Shard
from infercore.plugins.survey import Offer
from infercore.runtime.stage import LOCAL


@dataclass(frozen=True)
class Means:
    """The head node's own state, kept across pipeline restarts."""

    worker: Worker
    survey: Callable[[], Awaitable[Offer]]
    weight_server: WeightServer | None
    trust: Trust | None


class Local(Member):
    def __init__(self, means: Means, offer: Offer, on_end: Callable[[Member], None]) -> None:
        super().__init__(LOCAL, on_end)
        self.offer, self._means, self._worker = offer, means, means.worker
        self._group: tuple[int, Mesh] | None = None

    async def connect(self, epoch: int, sink: Callable[[Step], None]) -> None:
        await self._guarded(self._worker.begin(epoch, sink))

    async def finished(self) -> int:
        return self._worker.finished

    def send(self, step: Step) -> None:
        self._worker.put(step)

    def disband(self, epoch: int) -> None:
        if self._group is not None and self._group[0] == epoch:
            self._group[1].close()

    async def _join(self, wiring: pb.GroupWiring, listener: Listener) -> None:
        def report() -> None:
            if mesh.fault:
                self.end(NodeError(mesh.fault))
            listener.link_lost(self, wiring.epoch)

        loop, mesh = asyncio.get_running_loop(), await join(wiring, self._means.trust, None)
        mesh.on_break(partial(loop.call_soon_threadsafe, report))
        self._group = wiring.epoch, mesh

    async def _load(self, shard: Shard, in_group: bool) -> Capabilities:
        self.activity = f"loading layers {shard.start_layer} to {shard.end_layer}"
        try:
            return await self._worker.load(shard, self._group[1] if in_group and self._group else None)
        finally:
            self.activity = ""

    async def _unload(self) -> None:
        await self._worker.unload()

    async def _fetch(self, shard: Shard) -> None:
        if self._means.weight_server is not None:
            await tasks.detached(self._means.weight_server.fetch, shard)

    async def _survey(self) -> Offer:
        return await self._means.survey()
