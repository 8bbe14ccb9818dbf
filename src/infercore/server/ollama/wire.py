"""What all of Ollama's routes have in common: errors, names, times and `keep_alive`."""

from datetime import datetime, timezone
from typing import Any

from pydantic import SkipValidation

from infercore.contract import RequestError
from infercore.contract.durations import parse_duration
from infercore.server.bodies import Body
from infercore.server.errors import OPENAI_ERRORS, ErrorFormat
from infercore.server.routes import Service

ERRORS = ErrorFormat(lambda error: {"error": str(error)}, {"error": str}, OPENAI_ERRORS.too_long)


class OllamaRequest(Body):
    keep_alive: SkipValidation[float | str | None] = None
    options: dict[str, Any] = {}  # noqa: RUF012

    @property
    def keep_alive_s(self) -> float | None:
        if self.keep_alive is None:
            return None
        if (seconds := parse_duration(self.keep_alive)) is None:
            message = f"keep_alive must be seconds or a duration such as 5m, not {self.keep_alive!r:.40}."
            raise RequestError(message, "keep_alive")
        return seconds


def untagged(service: Service, name: str | None) -> str | None:
    """A name with no tag means the same as one with `:latest`."""
    return name if name is None or name in service.aliases else name.removesuffix(":latest")


def name_for(service: Service, requested: str | None) -> str:
    """Do as `Service.name` does."""
    served = service.name(requested if requested == service.served_name else untagged(service, requested))
    return requested or served


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
