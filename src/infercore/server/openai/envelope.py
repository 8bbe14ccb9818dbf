"""What chats and completions have in common."""

import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import Field

from infercore.contract.params import MAX_LOGPROBS
from infercore.frontend import Generation
from infercore.server.bodies import Body, Object
from infercore.server.encoding import EncodedList
from infercore.server.replies import EventTemplate

Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

WITHOUT_EFFECT = (
    *("metadata", "service_tier", "store", "user", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "verbosity", "prediction"),
)


class StreamOptions(Object):
    include_usage: bool | None = None


class GenerationRequest(Body):
    without_effect: ClassVar[tuple[str, ...]] = WITHOUT_EFFECT
    neutral: ClassVar[Mapping[str, list[object]]] = {
        "audio": [],
        "best_of": [1],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "moderation": [],
        "stop": [""],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


class Envelope:
    """What surrounds the choices: in each chunk of a stream, or once in a whole body."""

    def __init__(
        self, body: GenerationRequest, generation: Generation, *, model: str, id_prefix: str, kind: str
    ) -> None:
        self._generation = generation
        head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self._head = head | body.documents_used(generation)
        self._no_usage_yet = {"usage": None} if body.stream_options.include_usage else {}

    def chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "choices": [choice], **self._no_usage_yet}

    def template(self, choice_with: Callable[[str], dict[str, Any]]) -> EventTemplate:
        """For the chunks whose choices differ only in a piece of text."""
        return EventTemplate(lambda text: self.chunk(choice_with(text)))

    def last_chunks(self) -> list[dict[str, Any]]:
        return [self._with_usage([])] if self._no_usage_yet else []

    def whole(self, choices: AsyncIterator[dict[str, Any]]) -> Callable[[], Awaitable[object]]:
        async def content() -> object:
            return self._with_usage(await EncodedList.of(choices))

        return content

    def _with_usage(self, choices: object) -> dict[str, Any]:
        return {**self._head, "choices": choices, "usage": _usage(self._generation)}


def sketch(kind: str, choice: dict[str, object]) -> dict[str, object]:
    counts = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), int)
    return {
        "id": str,
        "object": kind,
        "created": int,
        "model": str,
        "documents_used?": (int, [int]),
        "choices": [{"index": int, **choice, "finish_reason": ("stop", "length", "tool_calls")}],
        "usage": {**counts, "prompt_tokens_details": {"cached_tokens": int}},
    }


def token_text(raw: bytes) -> str:
    """A token that is only part of a character shows its bytes, like `\\xf0\\x9f`."""
    return raw.decode(errors="backslashreplace")


def _usage(generation: Generation) -> dict[str, Any]:
    usage = generation.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
