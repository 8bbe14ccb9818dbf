"""Limits on connections: how many there are, and how long one may stay silent or leave its reply unread."""

import asyncio
import logging
import math
import sys
import time
from dataclasses import dataclass
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 8192
HEADERS_TIMEOUT_S = 20
WRITE_TIMEOUT_S = 60
"""A client that is behind must read `_LEAST_READ` bytes in each such time."""

CHECK_EVERY_S = 2.0
_LEAST_READ = 2**16
_OTHER_FILES = 64
_LOG_EVERY_S = 60


@dataclass
class ConnectionLimits:
    """What a server's connections share."""

    most: int
    _logged_at: float = -math.inf

    def log(self, reason: str) -> None:
        if (now := time.monotonic()) - self._logged_at > _LOG_EVERY_S:
            self._logged_at = now
            logger.warning("A connection was closed, since %s. Others are not logged for %d s.", reason, _LOG_EVERY_S)


def limited_protocol() -> type[asyncio.Protocol]:
    """Return the HTTP protocol for one server. Unlike httptools, h11 bounds headers and pipelining."""

    class Limited(_Connection):
        limits = ConnectionLimits(_most_connections())

    return Limited


class _Connection(H11Protocol):
    """With no room for a new one, the one that has waited longest for its client gives way, so /health answers."""

    limits: ConnectionLimits

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._since = time.monotonic()  # it was made, or its last reply ended
        self._behind: tuple[float, int] | None = None  # when it last read enough, and the bytes left then
        self._timer = self.loop.call_later(CHECK_EVERY_S, self._check)
        if len(self.connections) > self.limits.most:
            waiting = (each for each in self.connections if isinstance(each, _Connection) and each._awaits_client)
            min(waiting, key=lambda each: each._since)._drop(f"there were more than {self.limits.most}")

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._since = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._behind = None
        super().resume_writing()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    @property
    def _awaits_client(self) -> bool:
        return self._is_idle or self.cycle.more_body

    def _check(self) -> None:
        now, self._timer = time.monotonic(), self.loop.call_later(CHECK_EVERY_S, self._check)
        if self.flow.write_paused:
            unread = self.transport.get_write_buffer_size()
            if self._behind is None or unread <= self._behind[1] - _LEAST_READ:
                self._behind, self._since = (now, unread), now
            elif now - self._behind[0] > WRITE_TIMEOUT_S:
                self._drop(f"its client left a reply unread for {WRITE_TIMEOUT_S} s")
        elif self._is_idle and now - self._since > HEADERS_TIMEOUT_S:
            self._drop(f"its client sent no request for {HEADERS_TIMEOUT_S} s")

    def _drop(self, reason: str) -> None:
        self.limits.log(reason)
        self.connections.discard(self)
        self.transport.abort()


def _most_connections() -> int:
    """Raise the limit on open files as far as is allowed and needed, and keep some for other uses."""
    if sys.platform == "win32":
        return MAX_CONNECTIONS
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS * 5 // 4
    files = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return max(files - max(files // 5, _OTHER_FILES), 1)
