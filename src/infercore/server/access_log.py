"""Gives each request an id, counts it, and logs it in one line that has none of its text."""

import logging
import re
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import Headers
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infercore.server import ignored

logger = logging.getLogger(__name__)

GENERATION = "infercore.generation"
"""The key in a request's scope under which a reply leaves its `outcome` and its counts of tokens."""

IGNORED = "infercore.ignored"
"""The key of what was passed over in its body."""

SERVER_SEND = "infercore.send"
"""The key of the HTTP server's own `send`, before any middleware has wrapped it."""

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's clients read the first, and Anthropic's the second
_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_HUNG_UP = 499  # as nginx has it
_SUMMARY = ": {prompt_tokens} tokens in ({cached_tokens} cached), {completion_tokens} out"


class AccessLog:
    """`counts` is by route and status. A path is the client's own text, so only the route that it matches is kept."""

    def __init__(self, app: ASGIApp, routes: Sequence[Route], counts: Counter[tuple[str, int]]) -> None:
        self._app, self._routes, self._counts = app, routes, counts
        self._ignored = ignored.IgnoredLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, status, started = Headers(scope=scope).get(ID_HEADERS[0], ""), _HUNG_UP, time.perf_counter()
        request_id = given if _ID.fullmatch(given) else uuid.uuid4().hex[:16]
        route = next((each.path_format for each in self._routes if each.path_regex.match(scope["path"])), "unknown")

        async def stamp(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                self._counts[route, status] += 1  # before the client can have its answer, and ask for the metrics
                own = dict.fromkeys(ID_HEADERS, request_id)
                if IGNORED in scope and scope[IGNORED].names:
                    self._ignored.report(scope[IGNORED])
                    own[ignored.HEADER] = ", ".join(scope[IGNORED].names)
                message["headers"] = [*message.get("headers", ()), *Headers(own).raw]
            await send(message)

        scope[SERVER_SEND] = send
        try:
            return await self._app(scope, receive, stamp)
        finally:
            if status == _HUNG_UP:
                self._counts[route, status] += 1
            # Pages and probes ask for the rest every second.
            if scope["method"] in ("POST", "PUT", "PATCH", "DELETE") and not route.startswith("/page/"):
                seconds = round(time.perf_counter() - started, 3)
                _log({"request_id": request_id, "route": route, "status": status, "seconds": seconds}, scope)


def _log(fields: dict[str, Any], scope: Scope) -> None:
    usual = "done" if fields["status"] < 400 else "refused" if fields["status"] < 500 else "failed"
    fields |= scope.get(GENERATION) or {"outcome": "cancelled" if fields["status"] == _HUNG_UP else usual}
    detail = _SUMMARY.format_map(fields) if GENERATION in scope else f" with {fields['status']}"
    parts = fields["request_id"], fields["route"], fields["outcome"], detail, fields["seconds"]
    logger.info("[%s] %s %s%s, %.2f s", *parts, extra={"fields": fields})
