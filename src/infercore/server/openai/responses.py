"""`POST /v1/responses`, with no stored state."""

import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from infercore.contract import SamplingParams
from infercore.frontend import Generation
from infercore.server.errors import describe
from infercore.server.openai.inputs import ResponseRequest
from infercore.server.parts import Block, Blocks
from infercore.server.replies import Reply
from infercore.server.routes import Operation, Service

_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class _Writer:
    def __init__(self, body: ResponseRequest, params: SamplingParams, generation: Generation, model: str) -> None:
        self._generation, self._blocks = generation, Blocks(generation)
        self._key, self._numbers = uuid.uuid4().hex, count()
        self._head = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": body.instructions,
            "max_output_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "tools": [{"type": "function", **tool["function"]} for tool in params.tools],
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": params.parallel_tool_calls,
            "text": {"format": body.text.format or {"type": "text"}},
            "store": False,
            "error": None,
            **body.documents_used(generation),
        }

    async def events(self) -> AsyncIterator[dict[str, Any]]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))
        async for action, block, text in self._blocks:
            for event in self._events_of(action, block, text):
                yield event
        yield self._event(self._status, response=self._response(self._status))

    async def whole(self) -> object:
        async for _ in self._blocks:
            pass
        return self._response(self._status)

    def failure(self, error: Exception) -> dict[str, Any]:
        """The official client raises on the `error` of any event."""
        fault = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": fault}, error=fault)

    @property
    def _status(self) -> str:
        return "incomplete" if self._blocks.last.finish_reason == "length" else "completed"

    def _events_of(self, action: str, block: Block, text: str) -> Iterator[dict[str, Any]]:
        item, name, has_part = self._item(block), _EVENTS[block.kind], block.call is None
        place = {"item_id": item["id"], "output_index": block.index} | ({"content_index": 0} if has_part else {})
        logprobs: dict[str, Any] = {"logprobs": []} if block.kind == "text" else {}
        if action == "open":
            begun: dict[str, Any] = item | {"status": "in_progress"} | ({"content": []} if has_part else {})
            yield self._event("output_item.added", output_index=block.index, item=begun)
            if has_part:
                yield self._event("content_part.added", **place, part=item["content"][0])
        elif action == "add":
            yield self._event(f"{name}.delta", **place, **logprobs, delta=text)
        else:
            final = {"text": block.text} if has_part else {"name": item["name"], "arguments": block.text}
            yield self._event(f"{name}.done", **place, **logprobs, **final)
            if has_part:
                yield self._event("content_part.done", **place, part=item["content"][0])
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block) -> dict[str, Any]:
        is_cut = block.call is None and block is self._blocks.all[-1]
        item = {
            "id": f"{_PREFIXES[block.kind]}_{self._key}{block.index}",
            "status": self._status if is_cut else "completed",
        }
        if call := block.call:
            return {**item, "type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        part = {"type": _EVENTS[block.kind], "text": block.text}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [part]}
        return {**item, "type": "message", "role": "assistant", "content": [{**part, "annotations": []}]}

    def _response(self, status: str) -> dict[str, Any]:
        usage = self._generation.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return {
            **self._head,
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block) for block in self._blocks.all],
            "usage": None if status == "in_progress" else counts,
        }


async def _respond(service: Service, body: ResponseRequest) -> Reply:
    model, (messages, params) = service.name(body.model), await service.lane.run(ResponseRequest.translate, body)
    generation = await service.llm.submit([messages], params)
    writer = _Writer(body, params, generation, model)
    return Reply(generation, writer.events() if body.stream else writer.whole, failure=writer.failure)


_ITEMS = (
    {"type": "message", "id": str, "role": "assistant", "content": [{"type": "output_text", "text": str}]},
    {"type": "reasoning", "id": str, "content": [{"type": "reasoning_text", "text": str}]},
    {"type": "function_call", "id": str, "call_id": str, "name": str, "arguments": str},
)
_REPLY = {
    "id": str,
    "object": "response",
    "created_at": int,
    "model": str,
    "status": ("completed", "incomplete"),
    "output": [_ITEMS],
    "usage": dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), int),
    "documents_used?": int,
}

OPERATIONS = [
    Operation("POST", "/v1/responses", "The assistant's next turn, as items", _respond, _REPLY, ResponseRequest)
]
