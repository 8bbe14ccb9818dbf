"""What the server passes over in a request, and how it tells the client and the operator."""

import logging
from urllib.parse import quote

from infercore.contract import RequestError

logger = logging.getLogger(__name__)

HEADER = "x-ignored-fields"
_MOST_NAMED, _MOST_LOGGED, _LONGEST = 16, 256, 64


class Ignored:
    """One request's fields, tools and items that have no part in its answer. `names` are safe in a header or a log."""

    def __init__(self, *, is_strict: bool) -> None:
        self.names: list[str] = []
        self._is_strict = is_strict

    def add(self, name: str) -> None:
        """Note it, or in a strict server refuse the request."""
        if self._is_strict:
            raise unsupported(name)
        if len(self.names) < _MOST_NAMED:
            shown = quote(name[:_LONGEST], safe="", errors="replace")[:_LONGEST] or '""'
            self.names += [shown] * (shown not in self.names)


class IgnoredLog:
    """Logs each name once. Clients choose the names, so only the first few hundred are logged."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def report(self, ignored: Ignored) -> None:
        for name in ignored.names:
            if name not in self._seen and len(self._seen) < _MOST_LOGGED:
                self._seen.add(name)
                logger.warning("A request has '%s', which infercore ignores. --strict-fields would refuse it.", name)


def unsupported(name: str) -> RequestError:
    message = f"infercore does not support {name!r:.80} here. Leave it out."
    return RequestError(message, name[:80], "unsupported_parameter")
