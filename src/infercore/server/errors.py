"""Errors as each dialect's clients expect them."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from infercore.contract import InfercoreError, OverloadedError, RequestError, UnavailableError

ANTHROPIC_PATH = "/v1/messages"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}


class HttpError(RequestError):
    """A request's fault that has a status other than 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # ASCII escapes can carry any string, even a lone surrogate that an error quotes from a request.
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def is_anthropic(path: str) -> bool:
    return path.startswith(ANTHROPIC_PATH)


def error_response(error: Exception, path: str) -> Response:
    status, body = describe(error, path)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}.get(status)
    return json_response(body, status, error.headers if isinstance(error, HTTPException) else headers)


def describe(error: Exception, path: str = "") -> tuple[int, dict[str, Any]]:
    """Return the status and the body for an error. It has OpenAI's form on every route but Anthropic's."""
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
    if is_anthropic(path):
        kind = "api_error" if status >= 500 else _ANTHROPIC_KINDS.get(status, kind)
        return status, {"type": "error", "error": {"type": kind, "message": message}}
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}
