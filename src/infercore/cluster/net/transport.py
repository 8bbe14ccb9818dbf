"""gRPC's channels, servers and streams, set up alike on every machine."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from infercore.cluster.errors import LinkError, NodeError, plain
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.trust import MEMBER_NAME, VARIABLE, Trust
from infercore.contract import ConfigError

MAX_MESSAGE_BYTES = 512 * 2**20
CLOSED = "The connection closed."
OTHER_TOKEN = f"It has another {VARIABLE}, so it is refused."
NO_TOKEN = f"It has no {VARIABLE}, or is not an infercore node."
NOT_LISTENING = "Nothing is listening there."
NO_ROUTE = "There is no route to it."
SILENT = "It does not answer."

# gRPC's own threads send and answer the pings. So a machine that holds Python's lock while it loads is not taken
# for dead, and one that is frozen or cut off is noticed within the sum of these.
_PING_EVERY_MS, _PING_PATIENCE_MS = 1000, 5000
_CONNECT_PATIENCE_MS = 4000

_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", _PING_EVERY_MS),
    ("grpc.keepalive_timeout_ms", _PING_PATIENCE_MS),
    ("grpc.http2.ping_timeout_ms", _PING_PATIENCE_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
_CLIENT_OPTIONS = (
    ("grpc.min_reconnect_backoff_ms", _CONNECT_PATIENCE_MS),  # despite its name, the limit on connecting
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own, with no memory of earlier failures
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
)


def open_channel(address: Address, trust: Trust | None) -> grpc.aio.Channel:
    """`address` is an IP address. Without a token, nothing leaves this machine."""
    if address.ip is None or (trust is None and not address.is_loopback):
        raise LinkError(f"Without {VARIABLE}, only nodes on this machine can be used, and {address} is not.")
    target, options = f"ipv{address.ip.version}:{address}", _OPTIONS + _CLIENT_OPTIONS
    if trust is None:
        return grpc.aio.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(*trust.pems)
    return grpc.aio.secure_channel(target, credentials, (*options, ("grpc.ssl_target_name_override", MEMBER_NAME)))


def open_server(address: Address, trust: Trust | None) -> tuple[grpc.aio.Server, int]:
    """Return a server that has not been started, and the port that it took."""
    server = grpc.aio.server(options=(*_OPTIONS, ("grpc.so_reuseport", 0)))
    try:
        if trust is None:
            return server, server.add_insecure_port(str(address))
        authority, key, certificate = trust.pems
        credentials = grpc.ssl_server_credentials([(key, certificate)], authority, require_client_auth=True)
        return server, server.add_secure_port(str(address), credentials)
    except RuntimeError:
        raise ConfigError(
            f"Cannot listen on {address}. The port is in use, or the address is not this machine's. Change --listen."
        ) from None


@contextmanager
def explained() -> Iterator[None]:
    """Turn the failure of a call into a NodeError, or a LinkError if it is the link that failed."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        details = plain(error.details() or "")
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            raise NodeError(details) from None
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            raise NodeError("It is not an infercore node.") from None
        raise LinkError(_link_fault(details) or f"The call failed: {error.code().name}, {details}") from None
    except (asyncio.InvalidStateError, grpc.aio.UsageError):  # a write to a call that is over, or a closed channel
        raise LinkError(CLOSED) from None


def _link_fault(details: str) -> str | None:
    signs = (
        (("certificate_verify_failed", "alert_unknown_ca"), OTHER_TOKEN),
        (("wrong_version_number",), NO_TOKEN),
        (("failed parsing http/2", "http1.x server"), "It is not an infercore node. Is that the port of 'serve'?"),
        (("connection refused",), NOT_LISTENING),
        (("no route", "unreachable"), NO_ROUTE),
        (("timeout", "timed out", "deadline", "keepalive"), SILENT),
        (("socket closed", "connection reset", "end of tcp", "cancelling all calls", "error from core"), CLOSED),
    )
    return next((fault for words, fault in signs if any(word in details.lower() for word in words)), None)


async def messages(stream: Any) -> AsyncIterator[Any]:
    """Yield what arrives on either end of a stream, until the other end finishes it."""
    while (message := await stream.read()) is not grpc.aio.EOF:
        yield message


async def send_all(outbox: "asyncio.Queue[Any]", stream: Any) -> None:
    """Write what is queued, for ever. A stream takes one write at a time, and a stage should not wait for it."""
    while True:
        await stream.write(await outbox.get())
