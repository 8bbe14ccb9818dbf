"""What the replies of both routes have in common."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any, TypeVar

from infercore.runtime import Generation
from infercore.server.openai.requests import GenerationRequest
from infercore.server.replies import Reply

_Item = TypeVar("_Item")
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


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

    async def chunks() -> AsyncIterator[object]:
        no_usage_yet = {"usage": None} if body.stream_options.include_usage else {}
        async for choice in choices:
            yield {**head, "choices": [choice], **no_usage_yet}
        if body.stream_options.include_usage:
            yield {**head, "choices": [], "usage": _usage(generation)}

    async def whole() -> object:
        return {**head, "choices": [choice async for choice in choices], "usage": _usage(generation)}

    return Reply(generation, chunks() if body.stream else whole)


async def paced(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """Let the event loop turn now and then, so that a long list of log-probabilities holds up no other stream."""
    for count, item in enumerate(items, 1):
        yield item
        if count % 16 == 0:
            await asyncio.sleep(0)


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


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
