"""A request's JSON body, read within limits of size, depth and time."""

import asyncio
import json
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from infercore.contract import RequestError, UnavailableError
from infercore.frontend.offload import Lane
from infercore.server.errors import HttpError
from infercore.server.ledger import Claim
from infercore.server.media import without_media

MAX_BODY_BYTES = 4 * 2**20
MAX_WITH_MEDIA = 32 * 2**20
MAX_NESTING = 32
MAX_BRACKETS, MAX_COMMAS = 2**18, 2**20
BODY_TIMEOUT_S = 60
_MANY_VALUES = 2**16
_PARSED_BYTES, _CONTAINER_BYTES, _VALUE_BYTES = 8, 400, 100  # with the copies that checking and rendering make


class _Yielding(json.JSONDecoder):
    """The parser in Python is slower than the one in C, but lets the event loop's thread have the GIL meanwhile."""

    def __init__(self, **options: Any) -> None:
        # `dict` would take a large object's pairs in one call.
        super().__init__(**options, object_pairs_hook=lambda pairs: {name: value for name, value in pairs})  # noqa: C416
        self.scan_once = py_make_scanner(self)


async def read_body(request: Request, claim: Claim, lane: Lane) -> bytearray:
    """`claim` gets the body's bytes as they come, and then what they may grow to once they are parsed."""
    _check_size(int(request.headers.get("content-length", 0)), MAX_WITH_MEDIA)
    try:
        raw = await asyncio.wait_for(_read(request, claim), BODY_TIMEOUT_S)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HttpError(408, f"The whole body did not arrive within {BODY_TIMEOUT_S} s.") from None
    except asyncio.CancelledError:  # only the end of a shutdown cancels a request
        raise UnavailableError("The server stopped before the whole body arrived.") from None
    if len(raw) > MAX_BODY_BYTES:
        raw = await lane.run(without_media, raw, MAX_BODY_BYTES)
        _check_size(len(raw), MAX_BODY_BYTES)
    brackets, commas = _punctuation(raw, "The body")
    claim.add(len(raw) * _PARSED_BYTES + brackets * _CONTAINER_BYTES + commas * _VALUE_BYTES)
    return raw


def parse_json(raw: str | bytearray, what: str) -> dict[str, Any]:
    count = sum(_punctuation(raw.encode(errors="replace") if isinstance(raw, str) else raw, what))
    too_deep = f"{what} is nested deeper than the limit of {MAX_NESTING} levels."
    try:
        value = json.loads(raw, cls=_Yielding if count > _MANY_VALUES else None, parse_constant=_refuse_constant)
    except RecursionError:
        raise RequestError(too_deep) from None
    except ValueError as error:
        raise RequestError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        members = (member for item in level for member in (item.values() if isinstance(item, dict) else item))
        if not (level := [member for member in members if type(member) in (dict, list)]):
            return value
    raise RequestError(too_deep)


async def _read(request: Request, claim: Claim) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body), MAX_WITH_MEDIA)
        claim.add(len(chunk))
    return body


def _punctuation(raw: bytes | bytearray, what: str) -> tuple[int, int]:
    """Count the opening brackets and the commas, which bound the cost of parsing.

    Those inside strings count too, since a tool call's arguments are JSON in a string.
    """
    brackets, commas = raw.count(b"[") + raw.count(b"{"), raw.count(b",")
    for count, most, name in ((brackets, MAX_BRACKETS, "opening brackets"), (commas, MAX_COMMAS, "commas")):
        if count > most:
            raise HttpError(413, f"{what} has {count} {name}, and the limit is {most}.", code="body_too_large")
    return brackets, commas


def _check_size(size: int, most: int) -> None:
    if size > most:
        message = f"The body is larger than the limit of {MAX_BODY_BYTES} bytes, or {MAX_WITH_MEDIA} with its images."
        raise HttpError(413, message, code="body_too_large")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it contains {name}")
