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
from infercore.llm.pool import Member, Pool
from infercore.models.pooler import Task
from infercore.server.bodies import Body
from infercore.server.errors import OPENAI_ERRORS, ErrorFormat, HttpError
from infercore.server.store import Store

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
_LONGEST_NAME = 256  # of those that a pattern matches, since every chunk of the reply repeats it


@dataclass(frozen=True)
class Service:
    """What every route is given.

    Attributes:
        llm: The model that the request's body names, or else the first. It may still be loading.
        served_name: The model's name in the API, if that is not its id.
        aliases: Its other names, and patterns such as `claude-*`.
        requests: Counts them by route and status.
        lane: `await lane.run(function, body)` keeps work on a large body off the event loop.
        hold: Counts bytes that this request is about to hold, or refuses it if the server has no room for them.
        load_seconds: How long this request waited for its model.
    """

    llm: AsyncLLM
    served_name: str | None
    created: int
    requests: Counter[tuple[str, int]] = field(default_factory=Counter)
    lane: Lane = field(default_factory=Lane)
    aliases: Sequence[str] = ()
    store: Store = field(default_factory=Store)
    pool: Pool = field(kw_only=True)
    hold: Callable[[int], None] = field(default=lambda _: None, kw_only=True)
    load_seconds: float = field(default=0, kw_only=True)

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
        if self._matches_pattern(requested):
            return requested
        raise _not_served(requested, names, "--served-name gives it more names.")

    def check_ready(self) -> None:
        if (reason := self.pool.waiting_for) is not None:
            raise UnavailableError(reason)

    async def offered(self) -> list[tuple[str, Member]]:
        """Return each model under each of its names, but for patterns."""
        if not self.pool.is_shared:
            self.check_ready()
        aliases = [name for name in self.aliases if not is_pattern(name)]
        return [
            (name, each)
            for each in await self.pool.offered()
            for name in dict.fromkeys([each.name, *aliases * each.is_first])
        ]

    async def member(self, requested: str | None, task: Task = "generate") -> Member:
        """Return the model that a request means, without loading it."""
        pool, first = self.pool, self.pool.first
        if first and not pool.is_shared:
            self.name(requested)
            return first
        if not requested:
            member = await pool.default(task)
        elif requested in self.aliases:
            member = first
        else:
            member = await pool.find(requested) or (first if self._matches_pattern(requested) else None)
        if member is None:
            names = [name for name, _ in await self.offered()]
            advice = "To get another, run 'infercore pull' there, and start it with --on-demand or --add-model."
            raise _not_served(requested or "", names, advice)
        return member

    def _matches_pattern(self, name: str) -> bool:
        return len(name) <= _LONGEST_NAME and any(fnmatchcase(name, each) for each in filter(is_pattern, self.aliases))


@dataclass(frozen=True)
class Operation:
    """One route of a dialect.

    Attributes:
        path: In Starlette's syntax. Its parameters become fields of the body, if there is one.
        answer: Is given the parsed `body`, or with none the request, whose body it cannot read. It returns a
            response, or what to send as JSON.
        reply: Describes that JSON in the OpenAPI document: a pydantic model, or `str` for plain text.
        errors: The form of this path's errors, and those of unknown paths below it. By default OpenAI's.
        stream_type: The media type of its reply, if the body asks to `stream`.
    """

    method: str
    path: str
    summary: str
    answer: Callable[[Service, Any], Awaitable[Response | dict[str, Any]]]
    reply: object
    body: type[Body] | None = None
    errors: ErrorFormat = OPENAI_ERRORS
    stream_type: str = "text/event-stream"

    def __post_init__(self) -> None:
        if self.method not in METHODS or not self.path.startswith("/"):
            raise EngineError(
                f"{self.method} {self.path} needs one of {', '.join(METHODS)}, and a path that begins with /."
            )
        compile_path(self.path)  # so that a wrong parameter is blamed on its dialect

    @property
    def streams(self) -> bool:
        return self.body is not None and "stream" in self.body.model_fields


def _not_served(requested: str, names: Sequence[str], advice: str) -> HttpError:
    problem = f"The model {requested!r:.100} is not served here" if requested else "No model here can answer that"
    message = f"{problem}. This server has: {', '.join(names) or 'none'}. {advice}"
    return HttpError(404, message, "model", "model_not_found")


def is_pattern(name: str) -> bool:
    return "*" in name


def main_name(names: Sequence[str]) -> str | None:
    return next((name for name in names if name and not is_pattern(name)), None)


def presented_keys(request: Request) -> list[str]:
    """OpenAI's clients send a bearer token, Copilot's first call a `token`, and Anthropic's a header of their own."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return [*[key] * (scheme.lower() in ("bearer", "token")), *request.headers.getlist("x-api-key")]
