"""Puts the dialects together."""

import time
from collections.abc import Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from infercore.contract import InfercoreError
from infercore.llm import AsyncLLM
from infercore.server import editors, megatron, metrics, openapi, page, state, tokens
from infercore.server.access import Access
from infercore.server.access_log import AccessLog
from infercore.server.anthropic import messages
from infercore.server.bodies import parse
from infercore.server.errors import error_response, json_response
from infercore.server.openai import chat, completions, models, responses
from infercore.server.reading import read_json
from infercore.server.routes import Operation, Service

_MODULES = (chat, completions, responses, models, messages, editors, megatron, tokens, state, metrics)


def create_app(
    llm: AsyncLLM, *, served_name: str | None = None, api_key: str | None = None, origins: Sequence[str] = ()
) -> ASGIApp:
    """`llm` may still be loading. While it is not ready, routes answer 503 with the reason."""
    service = Service(llm, served_name, int(time.time()))

    async def describe(*_: object) -> dict[str, Any]:
        return openapi.document(operations, has_key=api_key is not None)

    def route(operation: Operation) -> Route:
        async def endpoint(request: Request) -> Response:
            given = request if operation.body is None else parse(operation.body, await read_json(request))
            reply = await operation.answer(service, given)
            return reply if isinstance(reply, Response) else json_response(reply)

        return Route(operation.path, endpoint, methods=[operation.method])

    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    operations: list[Operation] = [operation for module in _MODULES for operation in module.OPERATIONS]
    operations.append(Operation("GET", "/openapi.json", "This document", describe, dict))
    pages = page.routes()
    routes = [*map(route, operations), *pages]
    # CORS comes first: a browser's preflight carries no key, and a page must be able to read a 401.
    middleware = [
        Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "PUT"],
            allow_headers=["*"],
            expose_headers=["x-request-id"],
        ),
        Middleware(Access, api_key=api_key, origins=origins, public={"/health", *(each.path for each in pages)}),
    ]
    handlers = dict.fromkeys((InfercoreError, HTTPException, Exception), handle)
    return AccessLog(
        Starlette(routes=routes, middleware=middleware, exception_handlers=handlers), routes, service.requests
    )
