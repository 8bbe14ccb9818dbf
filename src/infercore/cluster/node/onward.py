"""A node's link to the next stage."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.dialing import Connection, Dialer
from infercore.cluster.net.transport import explained, messages, send_all
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.facts import SESSION_KEY


class Onward:
    """One ordered stream. It is never reopened: steps may have been lost with it, so only the head can mend that."""

    def __init__(
        self, connection: Connection, call: Any, replies: AsyncIterator[Any], on_loss: Callable[[], None]
    ) -> None:
        self.outbox: asyncio.Queue[pb.Step] = asyncio.Queue()
        self._connection = connection
        self._task = asyncio.create_task(self._keep(call, replies, on_loss))

    @classmethod
    async def open(cls, dialer: Dialer, wiring: pb.Wiring, on_loss: Callable[[], None]) -> "Onward":
        connection = await dialer.connect(Address.parse(wiring.next_address), wiring.next_id)
        try:
            with explained():
                call = connection.stub.Forward(metadata=[(SESSION_KEY, wiring.next_session)])
                if await anext(replies := messages(call), None) is None:
                    raise LinkError("It did not accept the link.")
        except BaseException:
            await connection.close()
            raise
        return cls(connection, call, replies, on_loss)

    async def close(self) -> None:
        await tasks.stop([self._task])
        await self._connection.close()

    async def _keep(self, call: Any, replies: AsyncIterator[Any], on_loss: Callable[[], None]) -> None:
        async def ended() -> None:
            await anext(replies, None)

        with suppress(NodeError), explained():
            await tasks.first_of(ended(), send_all(self.outbox, call))
        on_loss()
