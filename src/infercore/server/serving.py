"""The life of a server process: listen, load, serve, and stop cleanly."""

import asyncio
import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from infercore.contract import ConfigError, UnavailableError
from infercore.llm import AsyncLLM
from infercore.llm.pool import Pool
from infercore.server.connections import HEADERS_TIMEOUT_S, limited_protocol

logger = logging.getLogger(__name__)

_LAST_WRITES_S = 2  # for a client that has stopped reading
_SLOW_START_S = 2
_RETRY_S = 1
_CLEAN_UP_S = 15
# conda's Python is built with headers too old to name this option.
_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25 if sys.platform == "linux" else None)
_UNSENT_BYTES = 2**16


def listen(host: str, port: int) -> socket.socket:
    """Take the port now, so that a busy one shows before a model is loaded."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} on {host} is already in use. Choose another with --port.") from None
        raise ConfigError(
            f"Cannot listen on {host!r}, port {port}: {error.strerror}. Check --host and --port."
        ) from None
    # Connections inherit this. Without it, a token can wait 40 ms for the client to acknowledge the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if _NOTSENT_LOWAT is not None:  # or the system buffers megabytes, and hides a slow reader's progress
        listener.setsockopt(socket.IPPROTO_TCP, _NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def run(main: Coroutine[None, None, None]) -> None:
    """Do as `asyncio.run` does, but on uvloop, which wakes a task and writes to a socket for less."""
    try:
        import uvloop
    except ImportError:  # it has no build for Windows
        asyncio.run(main)
    else:
        uvloop.run(main)


async def serve(
    llm: AsyncLLM | Pool, app: ASGIApp, listener: socket.socket, shutdown_timeout: float, *, owns_nodes: bool
) -> None:
    """Serve until SIGTERM or SIGINT. Answers then get `shutdown_timeout` seconds, or until a second signal.

    If it `owns_nodes`, their launcher is given time to end them, even while the model loads.
    """
    loop = asyncio.get_running_loop()
    config = uvicorn.Config(
        app,
        http=limited_protocol(),
        # Its default is httpx's 5 s too, so a client would now and then reuse a connection that was being closed.
        timeout_keep_alive=HEADERS_TIMEOUT_S,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=int(shutdown_timeout) + _LAST_WRITES_S,
    )
    server = _Server(config)
    has_started, cut_off = asyncio.Event(), asyncio.Event()

    def stop() -> None:
        if server.should_exit:
            cut_off.set()
        else:
            logger.info("Stopping. Answers in progress have %g s to finish.", shutdown_timeout)
            server.should_exit = True
            loop.call_later(shutdown_timeout, cut_off.set)

    def abandon() -> None:
        server.should_exit = True
        working.cancel()

    def on_signal(*_: object) -> None:
        if is_early := not (has_started.is_set() or server.should_exit):
            if not owns_nodes:
                os._exit(0)  # a loading thread cannot be interrupted, and leaves no file half written
            deadline = threading.Timer(_CLEAN_UP_S, os._exit, [0])
            deadline.daemon = True
            deadline.start()
        with suppress(RuntimeError):  # the loop has already closed
            loop.call_soon_threadsafe(abandon if is_early else stop)

    async def work() -> None:
        await _start(llm)
        has_started.set()
        async with llm:
            hint.cancel()
            gc.freeze()  # or a full collection would trace all that the libraries and the model have made
            logger.info("Serving on %s", url)
            await cut_off.wait()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: cut_off.set())
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    # A start may be long, as when nodes are missing. With --port 0, nobody could ask why without this.
    hint = loop.call_later(_SLOW_START_S, logger.info, "Until the model is ready, see %s/health for why.", url)
    working = asyncio.create_task(work())
    try:
        with suppress(asyncio.CancelledError):
            await working
    finally:
        server.should_exit = True
        await serving


async def _start(llm: AsyncLLM | Pool) -> None:
    """A server that an engine needs may start after this one."""
    said = ""
    while True:
        try:
            return await llm.start()
        except UnavailableError as error:
            if said != (said := str(error)):
                logger.warning("%s", said)
            await asyncio.sleep(_RETRY_S)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn's own handlers would cut streams off without a word, and then kill the process
