"""The head node's own stage, which steps reach with no socket."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from infercore.cluster import tasks
from infercore.cluster.head.member import Member
from infercore.cluster.step import Step
from infercore.cluster.weights.weight_server import WeightServer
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


class Local(Member):
    def __init__(self, means: Means, offer: Offer, on_end: Callable[[Member], None]) -> None:
        super().__init__(LOCAL, on_end)
        self.offer, self._means, self._worker = offer, means, means.worker

    async def connect(self, epoch: int, sink: Callable[[Step], None]) -> None:
        await self._guarded(self._worker.begin(epoch, sink))

    async def finished(self) -> int:
        return self._worker.finished

    def send(self, step: Step) -> None:
        self._worker.put(step)

    async def _load(self, shard: Shard) -> Capabilities:
        self.activity = f"loading layers {shard.start_layer} to {shard.end_layer}"
        try:
            return await self._worker.load(shard)
        finally:
            self.activity = ""

    async def _unload(self) -> None:
        await self._worker.unload()

    async def _fetch(self, shard: Shard) -> None:
        if self._means.weight_server is not None:
            await tasks.detached(self._means.weight_server.fetch, shard)

    async def _survey(self) -> Offer:
        return await self._means.survey()
