"""`POST /v1/messages`, and its `count_tokens`."""

import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

from infercore.server.anthropic.errors import ERRORS
from infercore.server.anthropic.requests import CountRequest, MessageRequest
from infercore.server.parts import Block, Blocks
from infercore.server.replies import EventTemplate, Reply
from infercore.server.routes import Operation, Service
from infercore.server.tokens import MAX_TOKENS

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_FULL = "model_context_window_exceeded"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


async def _answer(service: Service, body: MessageRequest) -> Reply:
    model, (messages, params) = service.name(body.model), await service.lane.run(CountRequest.translate, body)
    generation = await service.llm.submit([messages], params)
    blocks = Blocks(generation)
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
    head |= body.documents_used(generation)

    def usage() -> dict[str, int]:
        counts = generation.usage
        return {
            "input_tokens": counts.prompt_tokens - counts.cached_tokens,  # clients add up the three kinds of input
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": counts.cached_tokens,
            "output_tokens": counts.completion_tokens,
        }

    def ending() -> dict[str, str | None]:
        reason = blocks.last.finish_reason
        if reason == "length" and generation.usage.completion_tokens != params.max_tokens:
            return {"stop_reason": _FULL, "stop_sequence": None}
        stop = blocks.last.stop_string if reason == "stop" else None
        return {"stop_reason": "stop_sequence" if stop else reason and _REASONS[reason], "stop_sequence": stop}

    def start() -> dict[str, Any]:
        """It waits for the first token, by when it is known how much of the prompt was cached."""
        message: dict[str, Any] = {**head, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage()}
        return {"type": "message_start", "message": message}

    async def events() -> AsyncIterator[dict[str, Any] | str]:
        async for action, block, text in blocks:
            if action == "open":
                if block.index == 0:
                    yield start()
                template = _template(block)
                yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
            elif action == "add":
                yield template.fill(text)
            else:
                yield {"type": "content_block_stop", "index": block.index}
        if not blocks.all:
            yield start()
        yield {"type": "message_delta", "delta": ending(), "usage": usage()}
        yield {"type": "message_stop"}

    async def whole() -> object:
        return {**head, "content": list(map(_content, await blocks.whole())), **ending(), "usage": usage()}

    return Reply(generation, events() if body.stream else whole, failure=ERRORS.body)


async def _count(service: Service, body: CountRequest) -> dict[str, Any]:
    service.name(body.model)
    messages, params = await service.lane.run(CountRequest.translate, body)
    return {"input_tokens": len(await service.llm.tokenize(messages, params, limit=MAX_TOKENS))}


def _template(block: Block) -> EventTemplate:
    head, (kind, key) = {"type": "content_block_delta", "index": block.index}, _DELTAS[block.kind]
    return EventTemplate(lambda text: head | {"delta": {"type": kind, key: text}}, is_named=True)


def _content(block: Block) -> dict[str, Any]:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


_BLOCKS = (
    {"type": "text", "text": str},
    {"type": "thinking", "thinking": str, "signature": str},
    {"type": "tool_use", "id": str, "name": str, "input": dict},
)
_REPLY = {
    "id": str,
    "type": "message",
    "role": "assistant",
    "model": str,
    "documents_used?": int,
    "content": [_BLOCKS],
    "stop_reason": (*_REASONS.values(), "stop_sequence", _FULL),
    "stop_sequence": (str, None),
    "usage": {f"{kind}_tokens": int for kind in ("input", "cache_creation_input", "cache_read_input", "output")},
}

OPERATIONS = [
    Operation("POST", "/v1/messages", "The assistant's next turn, as blocks", _answer, _REPLY, MessageRequest, ERRORS),
    Operation(
        "POST",
        "/v1/messages/count_tokens",
        "The length of a chat's prompt",
        _count,
        {"input_tokens": int},
        CountRequest,
        ERRORS,
    ),
]
