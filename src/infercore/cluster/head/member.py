"""A machine that can take a stage, as the head node sees it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol, TypeVar

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError
from infercore.cluster.step import Step
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import Capabilities, InfercoreError, Shard
from infercore.plugins.survey import Offer

_Result = TypeVar("_Result")

LOAD_STALL_S = 300
"""A load that shows no progress for this long, and a second more for each MiB of its weights, has hung."""

_CHECK_EVERY_S = 1


def rest_after(faults: int) -> float:
    """The seconds for which a machine is left out, after its engine has failed so many times.

    They grow, or two machines that fail slowly would be chosen in turn for ever.
    """
    return float(min(5 * 4 ** min(faults - 1, 4), 600))


class Listener(Protocol):
    def deliver(self, step: Step) -> None:
        """Take a step that has passed the last stage."""

    def link_lost(self, sender: "Member", epoch: int) -> None: ...


class Member(ABC):
    """Any failure but a refused fetch ends a member for good. Its machine comes back as a new one.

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

    @property
    def label(self) -> str:
        """Its name, with its address if it has one."""
        return self.name

    def end(self, fault: InfercoreError) -> None:
        if self.fault is None:
            self.fault = fault
            self._ended.set()
            self._on_end(self)

    async def ended(self) -> NoReturn:
        await self._ended.wait()
        raise self._loss()

    async def join(self, wiring: pb.GroupWiring, listener: Listener) -> None:
        """Link it to the rest of a group. A failure raises a NodeError, and does not end it."""
        await tasks.first_of(self.ended(), self._join(wiring, listener))

    async def load(self, shard: Shard, *, in_group: bool = False) -> Capabilities:
        self.loaded = shard
        capabilities = await self._guarded(tasks.first_of(self._load(shard, in_group), self._stalled(shard)))
        if not in_group:
            self.warmed.add(shard)
        return capabilities

    async def unload(self) -> None:
        if self.loaded is not None:
            await self._guarded(self._unload())
            self.loaded = None

    async def fetch(self, shard: Shard) -> None:
        """Get a shard's weights on to the disk. Any loaded stage goes on running, even if this is refused."""
        try:
            await tasks.first_of(self.ended(), self._fetch(shard))
        except InfercoreError as error:
            if isinstance(error, LinkError):
                self.end(error)
            raise self._loss() if self.fault else NodeError(f"{self.name}: {error}") from None

    async def resurvey(self) -> None:
        """Measure its free memory again, unless layers of its own would count against it."""
        if self.loaded is None:
            self.offer = await self._guarded(self._survey())

    async def speed(self) -> float:
        """Measure again how fast it reads weights, and leave its offer as it is."""
        return (await self._guarded(self._survey())).bandwidth

    @abstractmethod
    async def finished(self) -> int:
        """The number of the last step that has left it."""

    @abstractmethod
    def send(self, step: Step) -> None: ...

    @abstractmethod
    def disband(self, epoch: int) -> None:
        """Have it let go of its group, even in the middle of an exchange. It does not wait for that."""

    @abstractmethod
    async def _join(self, wiring: pb.GroupWiring, listener: Listener) -> None: ...

    @abstractmethod
    async def _load(self, shard: Shard, in_group: bool) -> Capabilities: ...

    @abstractmethod
    async def _unload(self) -> None: ...

    @abstractmethod
    async def _fetch(self, shard: Shard) -> None: ...

    @abstractmethod
    async def _survey(self) -> Offer: ...

    async def _stalled(self, shard: Shard) -> NoReturn:
        """Count checks, not the clock, so that a pause of this process is not blamed on the member."""
        patience = LOAD_STALL_S + shard.get_layer_count() * self.offer.costs.layer_bytes / 2**20
        seen, waited = self.activity, 0
        while waited < patience:
            await asyncio.sleep(_CHECK_EVERY_S)
            seen, waited = self.activity, waited + _CHECK_EVERY_S if self.activity == seen else 0
        raise NodeError(f"It has made no progress with loading in {patience:.0f} s.")

    def _loss(self) -> NodeError:
        return NodeError(f"{self.label}: {self.fault}")

    async def _guarded(self, work: Coroutine[Any, Any, _Result]) -> _Result:
        """Raise a NodeError if the member ends first, or if `work` fails, which ends it."""
        try:
            return await tasks.first_of(self.ended(), work)
        except InfercoreError as error:
            self.end(error)
            raise self._loss() from None
