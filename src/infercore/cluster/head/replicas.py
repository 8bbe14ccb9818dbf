"""Starts a head node's replicas, each of which then fails and recovers by itself."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from infercore.cluster import tasks
from infercore.cluster.head.supervisor import Supervisor
from infercore.runtime.fleet import Fleet

logger = logging.getLogger(__name__)

_STRAGGLERS_S = 10


class Replicas:
    """`prelude` says what is happening before there are any."""

    def __init__(self, count: int) -> None:
        self.prelude = "Looking for nodes."
        self._count = count
        self._supervisors: Sequence[Supervisor] = ()
        self._starts: list[asyncio.Task[None]] = []

    async def start(self, supervisors: Sequence[Supervisor]) -> Fleet:
        """Wait until one can serve, and a little for the others. Those that are later join the fleet by themselves."""
        fleet, self._supervisors = Fleet(), supervisors

        async def start(index: int) -> None:
            try:
                fleet.add(await supervisors[index].start())
            except Exception as error:
                faults.append(error)
                if len(faults) == len(supervisors):
                    raise
                logger.error("Replica %d cannot start, and is left out. %s", index, error)

        faults: list[Exception] = []
        self._starts = [asyncio.create_task(start(index)) for index in range(len(supervisors))]
        while not fleet.drivers:
            pending = [task for task in self._starts if not task.done()]
            for ended in (await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        await asyncio.wait(self._starts, timeout=_STRAGGLERS_S)
        return fleet

    async def close(self) -> None:
        await tasks.stop(self._starts)
        for supervisor in self._supervisors:
            await supervisor.close()

    @property
    def waiting_for(self) -> str | None:
        """Why requests are being refused, which is only when no replica takes them."""
        reasons = [supervisor.waiting_for for supervisor in self._supervisors] or [self.prelude]
        return None if None in reasons else " ".join(filter(None, dict.fromkeys(reasons)))

    def status(self) -> list[dict[str, Any]]:
        unborn = [{"state": "waiting", "waiting_for": self.prelude}] * self._count
        return [supervisor.status() for supervisor in self._supervisors] or unborn
