"""A node's work for one head, from the moment that it attaches until it goes away."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from infercore.cluster.errors import NodeError
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.node.admission import AcceptedJob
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

    def receive(self, message: pb.Step) -> None:
        self.worker.put(steps.decode(message, self._accepted.bounds, self._name))

    async def fetch(self, layers: pb.Layers) -> Shard:
        shard = Shard(self._accepted.config.model_id, layers.start, layers.end, self._accepted.n_layers)
        if self._accepted.fetcher is not None:
            with self._busy():
                await self._accepted.fetcher.fetch(shard, self.head_origin, self._tell)
        return shard

    async def load(self, layers: pb.Layers) -> Capabilities:
        await self._disconnect()
        shard = await self.fetch(layers)
        with self._busy():
            self._tell(f"loading layers {shard.start_layer} to {shard.end_layer}")
            try:
                return await self.worker.load(shard)
            except InfercoreError:  # perhaps for a damaged tensor
                fetcher = self._accepted.fetcher
                if fetcher is None or not await fetcher.fetch(shard, self.head_origin, self._tell, verify=True):
                    raise
            return await self.worker.load(shard)

    async def unload(self) -> None:
        await self._disconnect()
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
        await self.worker.close()

    async def _disconnect(self) -> None:
        onward, self._onward = self._onward, None
        if onward is not None:
            await onward.close()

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
