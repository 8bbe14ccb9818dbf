"""A node inside a Ray worker.

This module travels by value and imports only the standard library at its top. So a worker needs no copy of this
plugin, and one without infercore can still say so.
"""

import asyncio
import socket
from contextlib import AsyncExitStack
from typing import Any


class Node:
    def __init__(self) -> None:
        self._resources = AsyncExitStack()
        self._address: str | None = None
        self._starting = asyncio.Lock()

    async def start(self, name: str, settings: dict[str, Any]) -> tuple[str | None, str]:
        """Return where it listens, or None and why it cannot. The secret comes here, since Ray stores __init__'s."""
        import ray

        host = ray.util.get_node_ip_address()
        worker = f"The Ray worker on {socket.gethostname()} ({host})"
        try:
            from infercore.llm import lend
        except ImportError as error:
            return None, f"{worker} lacks infercore ({error}). Install it there, with an engine."
        try:
            async with self._starting:
                listen = f"[{host}]:0" if ":" in host else f"{host}:0"
                node = lend(listen=listen, name=f"{name}@{host}", **settings)
                self._address = self._address or await self._resources.enter_async_context(node)
        except Exception as error:
            return None, f"{worker} cannot be a node. {error}"
        return self._address, ""

    async def stay(self) -> None:
        """Last as long as the node, so that the caller hears of its death. After a restart, there is none yet."""
        if self._address is not None:
            await asyncio.Future()
