"""Joins a Ray cluster as a driver."""

import asyncio
import logging
import socket
import sys
import threading
from concurrent.futures import Future
from urllib.parse import urlsplit

import ray

from infercore import ConfigError

logger = logging.getLogger("infercore.ray")

_PATIENCE_S = 5
_JOINING_S = 30
_HINT = "Start one with 'ray start --head', or set --launcher-option address=HOST:PORT."


async def join(address: str) -> None:
    """A process has one connection, which other models and the program itself may share. Ray closes it at exit."""
    if ray.is_initialized():
        return
    if any(argument.startswith("--api-key") for argument in sys.argv):
        logger.warning("Ray records this command line, where its users can read the key. Use INFERCORE_API_KEY.")
    outcome: Future[None] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            if address != "auto":
                _knock(address)
            ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    # Off the main thread, Ray leaves the signal handlers alone. As a daemon, it holds up no exit.
    threading.Thread(target=work, name="infercore-ray", daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(outcome), _JOINING_S)
    except ConfigError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or f"It has not answered in {_JOINING_S} s."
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
