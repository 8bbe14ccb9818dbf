"""What chats and completions have in common."""

import time
import uuid
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import Field

from infercore.contract.params import MAX_LOGPROBS
from infercore.frontend import Generation
from infercore.server.bodies import Body, Object
from infercore.server.replies import Reply

Alternatives: TypeAlias = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

WITHOUT_EFFECT = (
    *("metadata", "service_tier", "store", "user", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)


class StreamOptions(Object):
    include_usage: bool | None = None


class GenerationRequest(Body):
    without_effect: ClassVar[tuple[str, ...]] = WITHOUT_EFFECT
    neutral: ClassVar[Mapping[str, list[object]]] = {
        "best_of": [1],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "modalities": [["text"]],
        "stop": [""],
        "verbosity": ["medium"],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


def reply(
    body: GenerationRequest,
    generation: Generation,
    choices: AsyncIterator[dict[str, Any]],
    *,
    model: str,
    id_prefix: str,
    kind: str,
) -> Reply:
    """Send each of `choices` as a chunk if the request streams, and otherwise all of them in one body."""
    head = {"id": f"{id_prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
    head |= body.documents_used(generation)

    async def chunks() -> AsyncIterator[dict[str, Any]]:
        no_usage_yet = {"usage": None} if body.stream_options.include_usage else {}
        async for choice in choices:
            yield {**head, "choices": [choice], **no_usage_yet}
        if body.stream_options.include_usage:
            yield {**head, "choices": [], "usage": _usage(generation)}

    async def whole() -> object:
        return {**head, "choices": [choice async for choice in choices], "usage": _usage(generation)}

    return Reply(generation, chunks() if body.stream else whole)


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
