"""`Operation`, a dialect's route, and the `Service` that it is given."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path

from infercore.contract import EngineError, UnavailableError
from infercore.frontend.offload import Lane
from infercore.llm import AsyncLLM
from infercore.server.bodies import Body
from infercore.server.errors import OPENAI_ERRORS, ErrorFormat, HttpError
from infercore.server.store import Store

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_LONGEST_NAME = 256  # of those that a pattern matches, since every chunk of the reply repeats it


@dataclass(frozen=True)
class Service:
    """What every route is given.

    Attributes:
        llm: It may still be loading.
        served_name: The model's name in the API, if that is not its id.
        aliases: Its other names, and patterns such as `claude-*`.
        requests: Counts them by route and status.
        lane: `await lane.run(function, body)` keeps work on a large body off the event loop.
    """

    llm: AsyncLLM
    served_name: str | None
    created: int
    requests: Counter[tuple[str, int]] = field(default_factory=Counter)
    lane: Lane = field(default_factory=Lane)
    aliases: Sequence[str] = ()
    store: Store = field(default_factory=Store)

    @property
    def names(self) -> list[str]:
        """The model's name, and then its aliases."""
        return list(dict.fromkeys([self.served_name or self.llm.model_id, *self.aliases]))

    def name(self, requested: str | None = None) -> str:
        """Return the model's name for a reply, or raise the reason that it cannot answer."""
        if (reason := self.llm.waiting_for) is not None:
            raise UnavailableError(reason)
        names = self.names
        if not requested or requested in names:
            return requested or names[0]
        if len(requested) <= _LONGEST_NAME and any(fnmatchcase(requested, each) for each in filter(is_pattern, names)):
            return requested
        message = (
            f"The model {requested!r:.100} is not served here. This server has: {', '.join(names)}. "
            "--served-name gives it more names."
        )
        raise HttpError(404, message, "model", "model_not_found")


@dataclass(frozen=True)
class Operation:
    """One route of a dialect.

    Attributes:
        path: In Starlette's syntax. Its parameters become fields of the body, if there is one.
        answer: Is given the parsed `body`, or with none the request, whose body it cannot read. It returns a
            response, or what to send as JSON.
        reply: Describes that JSON in the OpenAPI document: a pydantic model, or `str` for plain text.
        errors: The form of this path's errors, and those of unknown paths below it. By default OpenAI's.
    """

    method: str
    path: str
    summary: str
    answer: Callable[[Service, Any], Awaitable[Response | dict[str, Any]]]
    reply: object
    body: type[Body] | None = None
    errors: ErrorFormat = OPENAI_ERRORS

    def __post_init__(self) -> None:
        if self.method not in METHODS or not self.path.startswith("/"):
            raise EngineError(
                f"{self.method} {self.path} needs one of {', '.join(METHODS)}, and a path that begins with /."
            )
        compile_path(self.path)  # so that a wrong parameter is blamed on its dialect

    @property
    def streams(self) -> bool:
        return self.body is not None and "stream" in self.body.model_fields


def is_pattern(name: str) -> bool:
    return "*" in name


def presented_keys(request: Request) -> list[str]:
    """OpenAI's clients send a bearer token, Copilot's first call a `token`, and Anthropic's a header of their own."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return [*[key] * (scheme.lower() in ("bearer", "token")), *request.headers.getlist("x-api-key")]
