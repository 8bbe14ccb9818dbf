"""Serves the web page: the files beside this one, as they are. They hold no data, so they need no key."""

from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # The scripts never parse HTML. With trusted types, the browser would stop any that came to.
    "content-security-policy": (
        "default-src 'self'; object-src 'none'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def routes() -> list[Route]:
    def route(name: str, content: bytes) -> Route:
        async def endpoint(_: Request) -> Response:
            return Response(content, headers=_HEADERS, media_type=_TYPES[PurePath(name).suffix])

        return Route("/" if name == "index.html" else f"/page/{name}", endpoint)

    return [route(file.name, file.read_bytes()) for file in files(__name__).iterdir() if file.name.endswith((*_TYPES,))]
