"""Errors as HTTP statuses, and as the bodies that a dialect's clients expect."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from infercore.contract import InfercoreError, OverloadedError, RequestError, UnavailableError
from infercore.contract.errors import ContextLengthError


class HttpError(RequestError):
    """An error with its HTTP status. Raise one for a request's fault whose status is not 400."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message, param, code)
        self.status = status


@dataclass(frozen=True)
class ErrorFormat:
    """A dialect's error bodies. `write` makes one, and `schema` describes it as `Operation.reply` does a reply.

    Attributes:
        too_long: Its words for a prompt of `{tokens}` over a `{context}`. Clients look for them, and then compact.
    """

    write: Callable[[HttpError], dict[str, Any]]
    schema: object
    too_long: str | None = None

    def body(self, error: Exception) -> dict[str, Any]:
        """Return the body for any exception, as for the event that ends a failed stream."""
        if isinstance(error, ContextLengthError) and self.too_long is not None:
            tokens = max(error.tokens, error.context_length + 1)  # a prompt that just fits leaves no room to answer
            message = self.too_long.format(tokens=tokens, context=error.context_length)
            error = RequestError(message, error.param, error.code)
        return self.write(_with_status(error))


def _write_openai(error: HttpError) -> dict[str, Any]:
    status = error.status
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


OPENAI_ERRORS = ErrorFormat(
    _write_openai,
    {"error": {"message": str, "type": str, "param": (str, None), "code": (str, None)}},
    "This model's maximum context length is {context} tokens. However, you requested {tokens} tokens or more. "
    "Shorten the prompt.",
)


def error_response(error: Exception, errors: ErrorFormat) -> Response:
    status, body = describe(error, errors)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}.get(status)
    # ASCII escapes can carry any string, even a lone surrogate that an error quotes from a request.
    text = json.dumps(body, separators=(",", ":"))
    return Response(text, status, error.headers if isinstance(error, HTTPException) else headers, "application/json")


def describe(error: Exception, errors: ErrorFormat = OPENAI_ERRORS) -> tuple[int, dict[str, Any]]:
    """Return the status and the body for an error."""
    return _with_status(error).status, errors.body(error)


def _with_status(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case RequestError():
            return HttpError(400, str(error), error.param, error.code)
        case HTTPException():
            return HttpError(error.status_code, error.detail)
        case OverloadedError():
            return HttpError(429, str(error), code="queue_full")
        case UnavailableError():
            return HttpError(503, str(error), code="unavailable")
        case InfercoreError():
            return HttpError(500, str(error), code="engine_error")
    return HttpError(500, "The server failed unexpectedly. Its log has the details.")
