"""Joins a Ray cluster as a driver."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import ray

from infercore import ConfigError

_PATIENCE_S = 5
_HINT = "Start one with 'ray start --head', or set --launcher-option address=HOST:PORT."


@asynccontextmanager
async def connected(address: str) -> AsyncIterator[None]:
    """A program that has joined Ray by itself keeps its own connection."""
    if ray.is_initialized():
        yield
        return
    await asyncio.to_thread(_join, address)  # off the main thread, Ray also leaves the signal handlers alone
    try:
        yield
    finally:
        await asyncio.to_thread(ray.shutdown)


def _join(address: str) -> None:
    if address != "auto":
        _knock(address)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot join the Ray cluster at {address}: {reason} {_HINT}") from error


def _knock(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not (url.hostname and url.port and url.scheme in ("", "ray")):
            raise ValueError("it is not auto, HOST:PORT or ray://HOST:PORT")
        socket.create_connection((url.hostname, url.port), _PATIENCE_S).close()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"There is no Ray cluster at {address} ({reason}). {_HINT}") from None
