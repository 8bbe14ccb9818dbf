"""A machine that can take a stage, as the head sees it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol, TypeVar

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError
from infercore.cluster.step import Step
from infercore.cluster.survey import Offer
from infercore.cluster.weights.library import Library
from infercore.cluster.worker import Worker
from infercore.contract import Capabilities, InfercoreError, Shard
from infercore.runtime.stage import LOCAL

_Result = TypeVar("_Result")


class Listener(Protocol):
    def deliver(self, step: Step) -> None:
        """Take a step that has passed the last stage."""

    def link_lost(self, sender: "Member", epoch: int) -> None: ...


class Member(ABC):
    """Any failure ends a member for good. Its machine comes back as a new one.

    Attributes:
        activity: What it is busy with, other than steps.
        loaded: The shard that it was last asked to load.
        warmed: Shards that it has loaded before, and so can load again with no download or conversion.
        fault: Why it ended.
    """

    offer: Offer

    def __init__(self, name: str, on_end: Callable[["Member"], None]) -> None:
        self.name = name
        self.activity = ""
        self.loaded: Shard | None = None
        self.warmed: set[Shard] = set()
        self.fault: InfercoreError | None = None
        self._on_end = on_end
        self._ended = asyncio.Event()

    def end(self, fault: InfercoreError) -> None:
        if self.fault is None:
            self.fault = fault
            self._ended.set()
            self._on_end(self)

    async def ended(self) -> NoReturn:
        await self._ended.wait()
        raise self._loss()

    async def load(self, shard: Shard) -> Capabilities:
        self.loaded = shard
        capabilities = await self._guarded(self._load(shard))
        self.warmed.add(shard)
        return capabilities

    async def unload(self) -> None:
        if self.loaded is not None:
            await self._guarded(self._unload())
            self.loaded = None

    @abstractmethod
    async def fetch(self, shard: Shard) -> None:
        """Get a shard's weights on to the disk, and leave any loaded stage running."""

    @abstractmethod
    async def finished(self) -> int:
        """The number of the last step that has left it."""

    @abstractmethod
    def send(self, step: Step) -> None: ...

    @abstractmethod
    async def _load(self, shard: Shard) -> Capabilities: ...

    @abstractmethod
    async def _unload(self) -> None: ...

    def _loss(self) -> NodeError:
        return NodeError(f"{self.name}: {self.fault}")

    async def _guarded(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Raise a NodeError if the member ends first, or if `work` fails, which ends it."""
        try:
            return await tasks.first_of(self.ended(), work)
        except InfercoreError as error:
            self.end(error)
            raise self._loss() from None


class Local(Member):
    """The head's own stage, which steps reach with no socket."""

    def __init__(self, worker: Worker, offer: Offer, library: Library | None, on_end: Callable[[Member], None]) -> None:
        super().__init__(LOCAL, on_end)
        self.offer, self._worker, self._library = offer, worker, library

    async def connect(self, epoch: int, sink: Callable[[Step], None]) -> None:
        await self._guarded(self._worker.begin(epoch, sink))

    async def fetch(self, shard: Shard) -> None:
        if self._library is not None:
            await self._guarded(tasks.detached(self._library.fetch, shard))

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
