"""Sends a generation's answer, and stops the work if the client hangs up."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from json.encoder import encode_basestring_ascii
from typing import Any, TypeAlias, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from infercore.contract import InfercoreError
from infercore.frontend import Generation
from infercore.server.access_log import GENERATION
from infercore.server.chunks import chunk_writer
from infercore.server.encoding import encode, send_json
from infercore.server.errors import describe
from infercore.server.ledger import Claim

logger = logging.getLogger(__name__)

JSON_LINES = "application/x-ndjson"
KEEP_ALIVE_S = 2
COUNT_EVERY_S = 2.0

_Result = TypeVar("_Result")
_Event: TypeAlias = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_HOLE = uuid.uuid4().hex


class EventTemplate:
    """Server-sent events that differ only in one string. The rest is encoded once, not for each token.

    Events that are numbered have the number under the key `counter`.
    """

    def __init__(self, event_with: Callable[[str], _Event], *, is_named: bool = False, counter: str = "") -> None:
        self._before, _, after = _framed(event_with(_HOLE), is_named).partition(f'"{_HOLE}"')
        self._after = after.removesuffix("}\n\n") + (f',"{counter}":' if counter else "")

    def fill(self, text: str, number: int | str = "") -> str:
        """Return the event for a `Reply` to send as it is."""
        return f"{self._before}{encode_basestring_ascii(text)}{self._after}{number}}}\n\n"


class Reply(Response):
    """Starlette's own responses notice a lost client only when they write, which may be minutes later."""

    def __init__(
        self,
        generation: Generation,
        content: AsyncIterator[_Event | str] | Callable[[], Awaitable[object]],
        failure: Callable[[Exception], _Event] | None = None,
        *,
        as_lines: bool = False,
    ) -> None:
        """`content` yields server-sent events, or returns the whole body.

        A dialect that names each event by its `type` has a `failure` event. The others end with `[DONE]`.
        With `as_lines`, each event is a line of JSON instead, as is a `failure`.
        """
        super().__init__()
        self._generation, self._content, self._failure = generation, content, failure
        self._framing = _LINES if as_lines else _NAMED_EVENTS if failure else _EVENTS

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(self._content, AsyncIterator):
            responding = _send_events(self._content, self._framing, self._failure, scope, send)
        else:
            responding = _send_whole(self._content, send)
        outcome = None
        # Only the end of a shutdown cancels a reply, and then only one whose client has stopped reading.
        with self._generation, self._generation.undelivered(), suppress(asyncio.CancelledError):
            outcome = await unless_hung_up(responding, receive)
        scope[GENERATION] = {"outcome": outcome or "cancelled", **asdict(self._generation.usage)}

    @contextmanager
    def counted_in(self, claim: Claim) -> Iterator[None]:
        """Keep what its generation holds in its request's claim. If there is no room, the generation is cancelled."""
        with self._generation:
            claim.add(size := self._held_bytes())
            self._recount_later(claim, size)
            try:
                yield
            finally:
                self._timer.cancel()

    def _held_bytes(self) -> int:
        return self._generation.held_bytes(with_read=not isinstance(self._content, AsyncIterator))

    def _recount_later(self, claim: Claim, before: int) -> None:
        def recount() -> None:
            claim.adjust((now := self._held_bytes()) - before)
            self._recount_later(claim, now)

        self._timer = asyncio.get_running_loop().call_later(COUNT_EVERY_S, recount)


async def unless_hung_up(work: Coroutine[Any, Any, _Result], receive: Receive) -> _Result | None:
    """Return what `work` does, or cancel it and return None if the client hangs up first. The body has been read."""
    working, hang_up = asyncio.create_task(work), asyncio.create_task(_disconnection(receive))
    try:
        await asyncio.wait((working, hang_up), return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        hang_up.cancel()
        working.cancel()
        del working  # or an error and this frame would hold each other, and the request's body, until a collection


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


async def _send_whole(content: Callable[[], Awaitable[object]], send: Send) -> str:
    await send_json(await content(), send)
    return "done"


def _framed(event: _Event, is_named: bool) -> str:
    name = f"event: {event['type']}\n" if is_named else ""
    return f"{name}data: {''.join(encode(event))}\n\n"


@dataclass(frozen=True)
class _Framing:
    """`filler` is what clients skip: a comment, or white space before a line of JSON."""

    media_type: str
    frame: Callable[[_Event], str]
    filler: bytes
    end: bytes = b""


_NAMED_EVENTS = _Framing("text/event-stream", partial(_framed, is_named=True), b": keep-alive\n\n")
_EVENTS = replace(_NAMED_EVENTS, frame=partial(_framed, is_named=False), end=b"data: [DONE]\n\n")
_LINES = _Framing(JSON_LINES, lambda event: f"{''.join(encode(event))}\n", b" ")


async def _send_events(
    events: AsyncIterator[_Event | str],
    framing: _Framing,
    failure: Callable[[Exception], _Event] | None,
    scope: Scope,
    send: Send,
) -> str:
    is_quiet = True

    async def keep_alive() -> None:
        """Clients and proxies hang up on silence, as in a queue or while a cluster recovers."""
        nonlocal is_quiet
        while True:
            await asyncio.sleep(KEEP_ALIVE_S)
            if is_quiet:
                await send({"type": "http.response.body", "body": framing.filler, "more_body": True})
            is_quiet = True

    headers = [
        (b"content-type", framing.media_type.encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    write = chunk_writer(scope)
    outcome, keeping = "done", asyncio.create_task(keep_alive())
    try:
        async for event in events:
            is_quiet = False
            body = (event if isinstance(event, str) else framing.frame(event)).encode()
            if not write(body):
                await send({"type": "http.response.body", "body": body, "more_body": True})
    except Exception as error:  # the status has been sent, so the error must travel as an event
        if not isinstance(error, InfercoreError):
            logger.exception("A stream failed.")
        body = framing.frame(failure(error) if failure else describe(error)[1]).encode()
        await send({"type": "http.response.body", "body": body, "more_body": True})
        outcome = "failed"
    finally:
        keeping.cancel()
    await send({"type": "http.response.body", "body": framing.end})
    return outcome


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
