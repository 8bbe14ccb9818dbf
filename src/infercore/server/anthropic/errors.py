"""Errors as Anthropic's clients expect them."""

from typing import Any

from infercore.server.errors import ErrorFormat, HttpError

_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _write(error: HttpError) -> dict[str, Any]:
    kind = "api_error" if error.status >= 500 else _KINDS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


ERRORS = ErrorFormat(
    _write,
    {"type": "error", "error": {"type": str, "message": str}},
    "prompt is too long: {tokens} tokens > {context} maximum",
)
