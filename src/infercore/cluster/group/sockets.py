"""Opens a group's sockets, under the cluster's mutual TLS. A node takes them on a port of its own."""

import asyncio
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from cryptography.hazmat.primitives import serialization

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.transport import SILENT
from infercore.cluster.net.trust import MEMBER_NAME, Trust
from infercore.contract import ConfigError

TICKET_BYTES = 32
"""A caller first sends a ticket, which says what the socket is for."""

PATIENCE_S = 10

_CONNECT_PATIENCE_S = 2
_MOST_UNCLAIMED = 256
_PAUSE_S = 0.1


def dial(address: Address, trust: Trust | None, ticket: bytes) -> socket.socket:
    """It blocks. `address` is an IP address, and without a token, nothing leaves this machine."""
    if address.ip is None or (trust is None and not address.is_loopback):
        raise LinkError(f"{address} cannot be a member of this group.")
    try:
        with ExitStack() as undo:
            connection = undo.enter_context(socket.create_connection((address.host, address.port), _CONNECT_PATIENCE_S))
            _tune(connection)
            if trust is not None:
                context = _context(trust, is_server=False)
                connection = undo.enter_context(context.wrap_socket(connection, server_hostname=MEMBER_NAME))
            connection.sendall(ticket)
            undo.pop_all()
    except OSError as error:
        reason = error.strerror or error
        raise LinkError(f"Its port for groups, {address}, cannot be reached ({reason}). See --group-port.") from None
    return connection


class GroupListener:
    """Keeps each caller until it is claimed by its ticket. One whose ticket is in `services` is served on a thread."""

    def __init__(
        self, address: Address, trust: Trust | None, services: dict[bytes, Callable[[socket.socket], None]]
    ) -> None:
        is_everywhere = address.ip is not None and address.ip.is_unspecified and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_everywhere or ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(
                ("" if is_everywhere else address.host, address.port), family=family, dualstack_ipv6=is_everywhere
            )
        except OSError as error:
            raise ConfigError(f"Cannot listen on {address}: {error.strerror}. Change --group-port.") from None
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._trust, self._services = trust, services
        self._unclaimed: dict[bytes, socket.socket] = {}
        self._arrived = asyncio.Condition()
        self._tasks = {asyncio.create_task(self._accept())}

    async def claim(self, ticket: bytes) -> socket.socket:
        async def arrival() -> socket.socket:
            async with self._arrived:
                await self._arrived.wait_for(lambda: ticket in self._unclaimed)
                return self._unclaimed.pop(ticket)

        try:
            return await asyncio.wait_for(arrival(), PATIENCE_S)
        except asyncio.TimeoutError:
            raise LinkError(SILENT) from None

    async def close(self) -> None:
        await tasks.stop(self._tasks)
        self._socket.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # such as having no descriptor left
                await asyncio.sleep(_PAUSE_S)
                continue
            if len(self._tasks) > _MOST_UNCLAIMED:
                connection.close()
            else:
                self._tasks.add(task := asyncio.create_task(self._keep(connection)))
                task.add_done_callback(self._tasks.discard)

    async def _keep(self, accepted: socket.socket) -> None:
        if (greeted := await tasks.detached(self._greet, accepted)) is None:
            return
        ticket, connection = greeted
        if self._unclaimed.setdefault(ticket, connection) is not connection:
            connection.close()
            return
        try:
            async with self._arrived:
                self._arrived.notify_all()
            await asyncio.sleep(PATIENCE_S)
        finally:
            if self._unclaimed.pop(ticket, None):
                connection.close()

    def _greet(self, connection: socket.socket) -> tuple[bytes, socket.socket] | None:
        with suppress(OSError), ExitStack() as undo:
            _tune(undo.enter_context(connection))
            if self._trust is not None:
                context = _context(self._trust, is_server=True)
                connection = undo.enter_context(context.wrap_socket(connection, server_side=True))
            ticket = b""
            while len(ticket) < TICKET_BYTES:
                if not (more := connection.recv(TICKET_BYTES - len(ticket))):
                    return None
                ticket += more
            if ticket not in self._services:
                undo.pop_all()
                return ticket, connection
            self._services[ticket](connection)
        return None


def _tune(connection: socket.socket) -> None:
    connection.settimeout(PATIENCE_S)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


@cache
def _context(trust: Trust, *, is_server: bool) -> ssl.SSLContext:
    """`ssl` takes a key only from a file, so it is there for a moment, under a password that never is."""
    authority, key, certificate = trust.pems
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=authority.decode())
    if is_server:
        context.num_tickets = 0
    password = secrets.token_hex().encode()
    locked = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
    )
    with TemporaryDirectory() as folder:
        (path := Path(folder, "member.pem")).write_bytes(certificate + locked)
        context.load_cert_chain(path, password=password)
    return context
