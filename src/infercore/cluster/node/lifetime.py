"""The life of a node: listen, announce, work, and leave cleanly."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError
from infercore.cluster.group import probe
from infercore.cluster.group.sockets import GroupListener
from infercore.cluster.net.addresses import DEFAULT_PORT, Address, reachable_at
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.net.transport import open_server
from infercore.cluster.net.trust import HOW_TO_GET_ONE, VARIABLE, Trust, require_token
from infercore.cluster.node.admission import JobAcceptor
from infercore.cluster.node.service import Service
from infercore.cluster.wire import facts
from infercore.cluster.wire.node_pb2_grpc import add_NodeServicer_to_server
from infercore.contract import ConfigError

logger = logging.getLogger(__name__)

_FAREWELL_S = 2
_LONGEST_NAME = 100


@asynccontextmanager
async def lend(
    acceptor: JobAcceptor,
    trust: Trust | None,
    *,
    listen: str | None = None,
    name: str | None = None,
    discover: bool = False,
    group_port: int | None = None,
) -> AsyncIterator[Address]:
    """Be a node for as long as the block lasts. It is given the address, with the port that was taken."""
    if name is not None and not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise ConfigError(f"A node's name must have 1 to {_LONGEST_NAME} printable characters, not {name!r:.120}.")
    if group_port is not None and not (type(group_port) is int and 0 <= group_port < 2**16):
        raise ConfigError(f"The group port must be from 0 to 65535, not {group_port!r:.20}.")
    cluster_id = require_token(trust).cluster_id if discover else None
    address = await _listening_address(listen, trust)
    server, port = open_server(address, trust)
    address = Address(address.host, port)
    greeting = facts.greeting(name or f"{socket.gethostname()}:{port}")
    groups = GroupListener(Address(address.host, group_port or 0), trust, {probe.TICKET: probe.answer})
    service = Service(acceptor, Dialer(greeting, trust), address, groups)
    add_NodeServicer_to_server(service, server)
    await server.start()
    announcing = []
    try:
        if cluster_id is not None:
            from infercore.cluster.net.discovery import announce

            announcing.append(asyncio.create_task(announce(cluster_id, greeting.id, address)))
        logger.info("The node %s is listening on %s", greeting.name, ", ".join(map(str, reachable_at(address))))
        if trust is None:
            logger.info("Only this machine can reach it. Set %s to let others.", VARIABLE)
        yield address
    finally:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(service.leave(), _FAREWELL_S)
        await server.stop(None)
        await groups.close()
        await tasks.stop(announcing)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(service.closed(), _FAREWELL_S)


async def _listening_address(listen: str | None, trust: Trust | None) -> Address:
    if listen is None:
        return Address("127.0.0.1" if trust is None else "0.0.0.0", DEFAULT_PORT)  # to gRPC, that includes IPv6
    try:
        address = min(await Address.parse(listen, any_port=True).resolve(), key=lambda each: ":" in each.host)
    except LinkError as error:
        raise ConfigError(f"{error} Change --listen.") from None
    if trust is None and not address.is_loopback:
        raise ConfigError(f"Without a token, a node listens only on loopback, not on {address}. {HOW_TO_GET_ONE}")
    return address
