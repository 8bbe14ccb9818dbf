"""Who may call the server: which web pages, and which keys."""

import hmac
import ipaddress
from collections.abc import Callable, Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from infercore.server.errors import HttpError
from infercore.server.routes import presented_keys


class Access:
    """Refuses a request before its body is read, unless its path is `public`.

    A foreign origin is refused outright. CORS alone would only hide the answer, after the work was done.
    """

    def __init__(
        self,
        app: ASGIApp,
        api_key: str | None,
        origins: Collection[str],
        public: Collection[str],
        refuse: Callable[[Exception, str], Response],
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._origins = origins
        self._public = public
        self._refuse = refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (self._app if refusal is None else self._refuse(refusal, scope["path"]))(scope, receive, send)

    def _refusal(self, request: Request) -> HttpError | None:
        headers, origin = request.headers, request.headers.get("origin")
        if request.scope["path"] in self._public:
            return None
        if not (origin is None or origin in self._origins or "*" in self._origins or self._is_own(origin, headers)):
            message = f"The origin {origin!r:.100} is not allowed. Name it with --allow-origin."
            return HttpError(403, message, code="origin_not_allowed")
        if self._api_key is not None:
            keys = (key.encode("latin-1") for key in presented_keys(request))
            if not any(hmac.compare_digest(key, self._api_key.encode()) for key in keys):
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                return HttpError(401, message, code="invalid_api_key")
        return None

    def _is_own(self, origin: str, headers: Headers) -> bool:
        """Whether this server served the page. Anyone can point a DNS name at this machine, so a name needs a key."""
        try:
            url = urlsplit(origin)
            if url.hostname != "localhost" and self._api_key is None:
                ipaddress.ip_address(url.hostname or "")
        except ValueError:
            return False
        return url.netloc == headers.get("host")
