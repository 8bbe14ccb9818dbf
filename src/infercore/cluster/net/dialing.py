"""Reaches a node by the fastest of its addresses."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError, NodeError
from infercore.cluster.net.addresses import MAX_ADDRESSES, Address
from infercore.cluster.net.transport import CLOSED, explained, open_channel
from infercore.cluster.net.trust import VARIABLE, Trust
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.facts import check_protocol
from infercore.cluster.wire.node_pb2_grpc import NodeStub
from infercore.partitioning import Link

CALL_PATIENCE_S = 120
"""For a call that is quick in itself. The node may be loading, and a dead link shows far sooner."""

_WAIT_FOR_OTHERS_S = 0.2  # once one address has answered
_PROBE_BYTES = 256 * 1024


@dataclass(frozen=True)
class Connection:
    address: Address
    channel: grpc.aio.Channel
    stub: NodeStub
    node: pb.Greeting

    @property
    def group_address(self) -> Address:
        return Address(self.address.host, self.node.group_port % 2**16)

    async def close(self) -> None:
        await self.channel.close()


@dataclass(frozen=True)
class Dialer:
    """`greeting` is this process's own."""

    greeting: pb.Greeting
    trust: Trust | None

    async def connect(self, address: Address, node_id: str | None = None) -> Connection:
        """With `node_id`, refuse any other node: an address such as 172.17.0.1 is another machine's on each."""
        channel = open_channel(address, self.trust)
        try:
            with explained():
                node = await (stub := NodeStub(channel)).Greet(self.greeting, timeout=CALL_PATIENCE_S)
            check_protocol(self.greeting, node)
            if node_id not in (None, node.id):
                raise LinkError("Another node is at its address.")
        except BaseException as error:
            await channel.close()
            if self.trust is None and str(error) == CLOSED:
                raise LinkError(f"It hung up. If it has a token, set {VARIABLE} here too.") from None
            raise
        return Connection(address, channel, stub, node)

    async def fastest(self, addresses: Sequence[Address], node_id: str | None = None) -> tuple[Connection, Link]:
        """Try all the addresses at once, time those that answer, and keep the best."""
        attempts = [asyncio.create_task(self.connect(address, node_id)) for address in addresses[:MAX_ADDRESSES]]
        best = None
        try:
            timed = [(connection, await _measure(connection)) for connection in await _answering(attempts)]
            best = min(timed, key=lambda pair: pair[1].latency + _PROBE_BYTES / pair[1].bandwidth)
            return best
        finally:
            await tasks.stop(attempts)
            for connection in _successes(attempts):
                if best is None or connection is not best[0]:
                    await connection.close()


async def _answering(attempts: list["asyncio.Task[Connection]"]) -> list[Connection]:
    pending = set(attempts)
    while pending and not _successes(attempts):
        _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
    if pending:
        await asyncio.wait(pending, timeout=_WAIT_FOR_OTHERS_S)
    if connections := _successes(attempts):
        return connections
    errors = [error for attempt in attempts if (error := attempt.exception())]
    # A refusal says more than an address that leads nowhere.
    raise min(errors, key=lambda error: isinstance(error, LinkError), default=NodeError("It has no address."))


def _successes(attempts: list["asyncio.Task[Connection]"]) -> list[Connection]:
    return [each.result() for each in attempts if each.done() and not each.cancelled() and not each.exception()]


async def _measure(connection: Connection) -> Link:
    async def quickest(size: int, rounds: int) -> float:
        seconds, padding = [], pb.Padding(data=bytes(size))
        for _ in range(rounds):
            started = time.perf_counter()
            await connection.stub.Swallow(padding, timeout=CALL_PATIENCE_S)
            seconds.append(time.perf_counter() - started)
        return min(seconds)

    with explained():
        round_trip, loaded = await quickest(0, 5), await quickest(_PROBE_BYTES, 3)
    return Link(round_trip / 2, _PROBE_BYTES / max(loaded - round_trip, loaded / 10))
