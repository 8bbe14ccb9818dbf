"""Loads the registered dialects into one table of routes, in which none hides another."""

import logging
from collections.abc import Collection, Iterable

from starlette.responses import Response
from starlette.routing import compile_path

from infercore.contract import ConfigError
from infercore.plugins import Dialect
from infercore.plugins.registry import collect, describe
from infercore.server.errors import OPENAI_ERRORS, error_response
from infercore.server.routes import Operation

logger = logging.getLogger(__name__)

_REMEDY = "Change the route, or uninstall its plugin."


class RouteTable:
    """The server's operations, in the order that they are matched.

    `reserved` are the server's own paths. Some need no API key, so a dialect may answer none of them by any method.
    """

    def __init__(self, dialects: Iterable[Dialect], reserved: Collection[str]) -> None:
        self._reserved = reserved
        self._owned: list[tuple[str, Operation]] = []
        for dialect in dialects:
            for operation in _load(dialect):
                self._add(dialect.name, operation)

    @property
    def operations(self) -> list[Operation]:
        return [operation for _, operation in self._owned]

    def error_response(self, error: Exception, path: str) -> Response:
        """Use the error format of the route that `path` matches, or else of the longest one that it begins with."""
        matched = (each for each in self.operations if _matches(each.path, path))
        below = (each for each in self.operations if path.startswith(each.path))
        nearest = next(matched, None) or max(below, key=lambda each: len(each.path), default=None)
        return error_response(error, nearest.errors if nearest else OPENAI_ERRORS)

    def _add(self, name: str, new: Operation) -> None:
        clash = f"The route {new.method} {new.path} of the {name} dialect clashes with"
        for path in self._reserved:
            if _matches(new.path, path):
                raise ConfigError(f"{clash} the server's own {path}. {_REMEDY}")
        for owner, old in self._owned:
            if _matches(old.path, compile_path(new.path)[1]) and (owner != name or old.method == new.method):
                raise ConfigError(f"{clash} {old.method} {old.path} of the {owner} dialect. {_REMEDY}")
        self._owned.append((name, new))


def _load(dialect: Dialect) -> list[Operation]:
    """One that fails is named, and does not stop the rest."""
    try:
        return collect([dialect.load()], Operation)
    except (Exception, SystemExit) as error:
        logger.warning("The %s dialect failed to load: %s", dialect.name, describe(error))
        return []


def _matches(route: str, path: str) -> bool:
    return compile_path(route)[0].match(path) is not None
