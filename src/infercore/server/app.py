"""The ASGI app: the registered dialects and the server's own routes, behind one key, one set of limits and one log."""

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
from infercore.plugins import Registry
from infercore.server import metrics, openapi, page, state
from infercore.server.access import Access
from infercore.server.access_log import AccessLog
from infercore.server.dialects import RouteTable
from infercore.server.endpoint import Endpoint
from infercore.server.ledger import Ledger
from infercore.server.routes import METHODS, Operation, Service


def create_app(
    llm: AsyncLLM,
    *,
    registry: Registry | None = None,
    served_name: str | None = None,
    api_key: str | None = None,
    origins: Sequence[str] = (),
) -> ASGIApp:
    """`llm` may still be loading, and routes then answer 503. With no `registry`, the installed plugins are used."""
    service, ledger = Service(llm, served_name, int(time.time())), Ledger()

    async def describe(*_: object) -> dict[str, Any]:
        return openapi.document(operations, has_key=api_key is not None)

    def route(operation: Operation) -> Route:
        return Route(operation.path, Endpoint(operation, service, ledger), methods=[operation.method])

    async def handle(request: Request, error: Exception) -> Response:
        return table.error_response(error, request.scope["path"])

    own = [*state.OPERATIONS, *metrics.OPERATIONS, Operation("GET", "/openapi.json", "This document", describe, dict)]
    pages = page.routes()
    reserved = [each.path for each in own] + [each.path for each in pages]
    table = RouteTable((registry or Registry.installed()).dialects.values(), reserved)
    operations, public = [*table.operations, *own], {"/health", *(each.path for each in pages)}
    routes = [*map(route, operations), *pages]
    # CORS comes first: a browser's preflight carries no key, and a page must be able to read a 401.
    middleware = [
        Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=[method for method in METHODS if any(each.method == method for each in operations)],
            allow_headers=["*"],
            expose_headers=["x-request-id"],
        ),
        Middleware(Access, api_key=api_key, origins=origins, public=public, refuse=table.error_response),
    ]
    handlers = dict.fromkeys((InfercoreError, HTTPException, Exception), handle)
    return AccessLog(
        Starlette(routes=routes, middleware=middleware, exception_handlers=handlers), routes, service.requests
    )
