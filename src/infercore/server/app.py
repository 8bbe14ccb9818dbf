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
from starlette.types import ASGIApp, Receive, Scope, Send

from infercore.contract import InfercoreError
from infercore.llm import AsyncLLM
from infercore.llm.pool import Pool
from infercore.plugins import Registry
from infercore.server import ignored, metrics, openapi, page, state
from infercore.server.access import Access
from infercore.server.access_log import ID_HEADERS, AccessLog
from infercore.server.dialects import RouteTable
from infercore.server.endpoint import Endpoint
from infercore.server.ledger import Ledger
from infercore.server.page.markdown import Renderer
from infercore.server.routes import METHODS, Operation, Service, main_name


def create_app(
    llm: AsyncLLM,
    *,
    registry: Registry | None = None,
    served_name: str | Sequence[str] | None = None,
    api_key: str | None = None,
    origins: Sequence[str] = (),
    strict_fields: bool = False,
    pool: Pool | None = None,
) -> ASGIApp:
    """`llm` may still be loading, and routes then answer 503. With no `registry`, the installed plugins are used.

    It is the only model, unless it is the first of a `pool`.
    """
    names = [name for name in ([served_name] if isinstance(served_name, str) else served_name or ()) if name]
    first = main_name(names)
    service, ledger = Service(llm, first, int(time.time()), aliases=names, pool=pool or Pool(llm, first)), Ledger()

    async def describe(*_: object) -> dict[str, Any]:
        return openapi.document(operations, has_key=api_key is not None, is_strict=strict_fields)

    def route(operation: Operation) -> Route:
        return Route(operation.path, Endpoint(operation, service, ledger, strict_fields), methods=[operation.method])

    async def handle(request: Request, error: Exception) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            served = ", ".join(f"{each.method} {each.path}" for each in operations)
            detail = f"{error.detail}: {request.method} {path!r:.100}. This server has: {served}."
            error = HTTPException(error.status_code, detail, error.headers)
        return table.error_response(error, path)

    own = [*state.OPERATIONS, *metrics.OPERATIONS, Operation("GET", "/openapi.json", "This document", describe, dict)]
    pages, markdown = page.routes(), Renderer().operation
    reserved = [each.path for each in (*own, markdown)] + [each.path for each in pages]
    table = RouteTable((registry or Registry.installed()).dialects.values(), reserved)
    operations, public = [*table.operations, *own], {"/health", *(each.path for each in pages)}
    routes = [*map(route, operations), route(markdown), *pages]
    # CORS comes first: a browser's preflight carries no key, and a page must be able to read a 401.
    middleware = [
        Middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=[method for method in METHODS if any(each.method == method for each in operations)],
            allow_headers=["*"],
            expose_headers=[*ID_HEADERS, ignored.HEADER],
        ),
        Middleware(Access, api_key=api_key, origins=origins, public=public, refuse=table.error_response),
    ]
    handlers = dict.fromkeys((InfercoreError, HTTPException, Exception), handle)
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
    return _with_optional_version(AccessLog(app, routes, service.requests), routes)


def _with_optional_version(app: ASGIApp, routes: Sequence[Route]) -> ASGIApp:
    """A base URL may lack `/v1`. The path is mended first, so that the key, the limits and the log see one route."""

    def is_served(path: str) -> bool:
        return any(each.path_regex.match(path) for each in routes)

    async def mended(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not is_served(scope["path"]) and is_served(path := f"/v1{scope['path']}"):
            scope["path"] = path
        await app(scope, receive, send)

    return mended
