"""Errors as OpenAI's clients expect them."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from infercore.contract import InfercoreError, OverloadedError, RequestError, UnavailableError


class HttpError(RequestError):
    """A request's fault that has a status other than 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII escapes can carry any string, even a lone surrogate that an error quotes from a request.
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}.get(status)
    return json_response(body, status, error.headers if isinstance(error, HTTPException) else headers)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """Return the status and the body for an error."""
    message, param, code = str(error), None, None
    match error:
        case RequestError():
            status, param, code = getattr(error, "status", 400), error.param, error.code
        case HTTPException():
            status, message = error.status_code, error.detail
        case OverloadedError():
            status, code = 429, "queue_full"
        case UnavailableError():
            status, code = 503, "unavailable"
        case InfercoreError():
            status, code = 500, "engine_error"
        case _:
            status, message = 500, "The server failed unexpectedly. Its log has the details."
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
