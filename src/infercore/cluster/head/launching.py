"""Runs a plugin's launcher, and tells the rosters where its nodes are."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from infercore.cluster import tasks
from infercore.cluster.head.head import Head
from infercore.cluster.net.addresses import Address
from infercore.contract import ConfigError, InfercoreError
from infercore.plugins import Launch, Launcher
from infercore.plugins.registry import describe

logger = logging.getLogger(__name__)


class Launched:
    """The nodes of one run. Each keeps its place in its replica, wherever it is started again."""

    def __init__(self, launcher: Launcher, replicas: int, nodes: int) -> None:
        self._launcher, self._replicas, self._nodes = launcher, replicas, nodes
        self._addresses: dict[tuple[int, int], Address] = {}
        self._heads: Sequence[Head] = ()
        self._is_whole = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self, options: Mapping[str, str], settings: Mapping[str, Any]) -> list[str]:
        """Wait until every node listens. Return their addresses, replica by replica."""
        if unknown := [name for name in options if name not in self._launcher.options]:
            known = ", ".join(self._launcher.options) or "none"
            raise ConfigError(f"There is no launcher option {unknown[0]!r}. This launcher has: {known}.")
        options = {name: str(value) for name, value in options.items()}
        launch = Launch(
            replicas=self._replicas, nodes=self._nodes, options=options, settings=settings, report=self._put
        )
        self._tasks.append(running := asyncio.create_task(self._run(launch)))

        async def failure() -> None:
            await asyncio.shield(running)

        await tasks.first_of(self._is_whole.wait(), failure())
        return [str(address) for _, address in sorted(self._addresses.items())]

    def follow(self, heads: Sequence[Head]) -> None:
        self._heads = heads
        for (replica, node), address in self._addresses.items():
            heads[replica].roster.static[node].addresses = (address,)

    async def close(self) -> None:
        await tasks.stop(self._tasks)

    def _put(self, replica: int, node: int, address: str) -> None:
        if replica not in range(self._replicas) or node not in range(self._nodes):
            raise ConfigError(f"The launcher reported node {node} of replica {replica}, which was not asked for.")
        self._addresses[replica, node] = Address.parse(address)
        if len(self._addresses) == self._replicas * self._nodes:
            self._is_whole.set()
        if self._heads:
            self.follow(self._heads)

    async def _run(self, launch: Launch) -> None:
        name = self._launcher.name
        try:
            await self._launcher.run(launch)
            raise ConfigError(f"The {name} launcher has ended early.")
        except Exception as error:
            is_explained = isinstance(error, InfercoreError)
            reason = str(error) if is_explained else f"The {name} launcher failed. {describe(error)}"
            if not self._is_whole.is_set():
                raise ConfigError(reason) from error
            logger.error("%s Lost nodes will no longer be replaced.", reason)
