"""A request's JSON body, read within limits of size, depth and time."""

import asyncio
import json
from typing import Any, NoReturn

from starlette.requests import ClientDisconnect, Request

from infercore.contract import RequestError, UnavailableError
from infercore.server.errors import HttpError

MAX_BODY_BYTES = 4 * 2**20
MAX_NESTING = 32
BODY_TIMEOUT_S = 60


async def read_json(request: Request) -> dict[str, Any]:
    _check_size(int(request.headers.get("content-length", 0)))
    try:
        raw = await asyncio.wait_for(_read(request), BODY_TIMEOUT_S)
    except (asyncio.TimeoutError, ClientDisconnect):
        raise HttpError(408, f"The whole body did not arrive within {BODY_TIMEOUT_S} s.") from None
    except asyncio.CancelledError:  # only the end of a shutdown cancels a request
        raise UnavailableError("The server stopped before the whole body arrived.") from None
    return parse_json(raw, "The body")


def parse_json(raw: str | bytearray, what: str) -> dict[str, Any]:
    too_deep = f"{what} is nested deeper than the limit of {MAX_NESTING} levels."
    try:
        value = json.loads(raw, parse_constant=_refuse_constant)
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


async def _read(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(len(body))
    return body


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HttpError(413, f"The body is larger than the limit of {MAX_BODY_BYTES} bytes.", code="body_too_large")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it contains {name}")
