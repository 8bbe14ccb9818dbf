"""The routes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from infercore.contract import InfercoreError, UnavailableError
from infercore.llm import AsyncLLM
from infercore.server.access import Access
from infercore.server.body import read_json
from infercore.server.errors import HttpError, error_response, json_response
from infercore.server.openai.chat import chat
from infercore.server.openai.completions import complete
from infercore.server.openai.requests import ChatRequest, CompletionRequest, GenerationRequest, parse

_Body = TypeVar("_Body", bound=GenerationRequest)


def create_app(
    llm: AsyncLLM, *, served_name: str | None = None, api_key: str | None = None, origins: Sequence[str] = ()
) -> Starlette:
    """`llm` may still be loading. While it is not ready, routes answer 503 with the reason."""
    created = int(time.time())

    def served(requested: str | None = None) -> str:
        if (reason := llm.waiting_for) is not None:
            raise UnavailableError(reason)
        name = served_name or llm.model_id
        if requested not in (None, "", name):
            message = f"The model {requested!r:.100} is not served here. This server has: {name}."
            raise HttpError(404, message, "model", "model_not_found")
        return name

    def card(name: str) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "infercore",
            "max_model_len": llm.context_length,
        }

    def generating(
        path: str, kind: type[_Body], answer: Callable[[AsyncLLM, str, _Body], Awaitable[Response]]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            body = parse(kind, await read_json(request))
            return await answer(llm, served(body.model), body)

        return Route(path, endpoint, methods=["POST"])

    def showing(path: str, content: Callable[[Request], object]) -> Route:
        async def endpoint(request: Request) -> Response:
            return json_response(content(request))

        return Route(path, endpoint)

    def health(_: Request) -> dict[str, str]:
        served()
        return {"status": "ok"}

    async def handle(_: Request, error: Exception) -> Response:
        return error_response(error)

    routes = [
        generating("/v1/chat/completions", ChatRequest, chat),
        generating("/v1/completions", CompletionRequest, complete),
        showing("/v1/models", lambda _: {"object": "list", "data": [card(served())]}),
        showing("/v1/models/{name:path}", lambda request: card(served(request.path_params["name"]))),
        showing("/health", health),
        showing("/cluster", lambda _: llm.status()),
    ]
    # CORS comes first: a browser's preflight carries no key, and a page must be able to read a 401.
    middleware = [
        Middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(Access, api_key=api_key, origins=origins),
    ]
    handlers = dict.fromkeys((InfercoreError, HTTPException, Exception), handle)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)
