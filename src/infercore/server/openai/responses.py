"""`POST /v1/responses`."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any

from infercore.frontend import Generation
from infercore.server.errors import describe
from infercore.server.openai.history import Recalled, remember
from infercore.server.openai.inputs import ResponseRequest, Translation
from infercore.server.openai.tools import SEARCH, InputStream, custom_input
from infercore.server.parts import Block, Blocks
from infercore.server.replies import EventTemplate, Reply
from infercore.server.routes import Operation, Service
from infercore.server.store import Store

_FORMS = {  # the prefix of an item's id, the name of its events, and the key of its whole text
    "reasoning": ("rs", "reasoning_text", "text"),
    "text": ("msg", "output_text", "text"),
    "function": ("fc", "function_call_arguments", "arguments"),
    "custom": ("ctc", "custom_tool_call_input", "input"),
    SEARCH: ("tsc", "", ""),
}


class _Writer:
    def __init__(
        self, body: ResponseRequest, chat: Translation, generation: Generation, model: str, store: Store
    ) -> None:
        self._generation, self._blocks, self._store = generation, Blocks(generation), store
        self._origins, self._asked, params = chat.origins, chat.asked, chat.params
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
            "store": body.store,
            "previous_response_id": body.previous_response_id,
            "error": None,
            **body.documents_used(generation),
        }

    async def events(self) -> AsyncIterator[dict[str, Any] | str]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress", []))
        try:
            async for action, block, text in self._blocks:
                if action == "open":
                    form, custom = self._form(block), InputStream()
                    template = self._template(block)
                    for event in self._opening(block):
                        yield event
                    continue
                if form == "custom":
                    text = custom.more(block.text, is_whole=block.is_whole)
                if text and form != SEARCH:
                    yield template.fill(text, next(self._numbers))
                if action == "close":
                    for event in self._closing(block):
                        yield event
        finally:  # a client that hangs up may still refer to the items that it has seen
            response = self._stored(self._blocks.all)
        yield self._event(self._status, response=response)

    async def whole(self) -> object:
        return self._stored(await self._blocks.whole())

    def failure(self, error: Exception) -> dict[str, Any]:
        """The official client raises on the `error` of any event."""
        fault = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        response = self._response("failed", self._blocks.all) | {"error": fault}
        return self._event("failed", response=response, error=fault)

    @property
    def _status(self) -> str:
        return "incomplete" if self._blocks.last.finish_reason == "length" else "completed"

    def _form(self, block: Block) -> str:
        return self._origins[block.call.name].kind if block.call else block.kind

    def _id(self, block: Block) -> str:
        return f"{_FORMS[self._form(block)][0]}_{self._key}{block.index}"

    def _place(self, block: Block) -> dict[str, Any]:
        return {"item_id": self._id(block), "output_index": block.index} | ({} if block.call else {"content_index": 0})

    def _template(self, block: Block) -> EventTemplate:
        head = {"type": f"response.{_FORMS[self._form(block)][1]}.delta", **self._place(block), **_scores(block)}
        return EventTemplate(lambda text: head | {"delta": text}, is_named=True, counter="sequence_number")

    def _opening(self, block: Block) -> Iterator[dict[str, Any]]:
        item = self._item(block)
        begun: dict[str, Any] = item | {"status": "in_progress"} | ({} if block.call else {"content": []})
        yield self._event("output_item.added", output_index=block.index, item=begun)
        if not block.call:
            yield self._event("content_part.added", **self._place(block), part=item["content"][0])

    def _closing(self, block: Block) -> Iterator[dict[str, Any]]:
        item, place, (_, name, key) = self._item(block), self._place(block), _FORMS[self._form(block)]
        if not block.call:
            yield self._event(f"{name}.done", **place, **_scores(block), text=block.text)
            yield self._event("content_part.done", **place, part=item["content"][0])
        elif name:
            yield self._event(f"{name}.done", **place, name=item["name"], **{key: item[key]})
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block) -> dict[str, Any]:
        if block.call:
            status = "completed" if block.is_whole else "incomplete"
            return {"id": self._id(block), "status": status, "call_id": block.call.id} | self._call(
                block.call.name, block
            )
        item = {"id": self._id(block), "status": self._status if block is self._blocks.all[-1] else "completed"}
        part = {"type": _FORMS[block.kind][1], "text": block.text}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [part]}
        return {**item, "type": "message", "role": "assistant", "content": [{**part, "annotations": []}]}

    def _call(self, function: str, block: Block) -> dict[str, Any]:
        """A client may run an incomplete call. Half of some JSON does not parse, but half of a script would run."""
        origin = self._origins[function]
        if origin.kind == SEARCH:
            arguments = json.loads(block.text) if block.is_whole else {}
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        name = {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
        if origin.kind == "custom":
            return {"type": "custom_tool_call", **name, "input": custom_input(block.text) if block.is_whole else ""}
        return {"type": "function_call", **name, "arguments": block.text}

    def _stored(self, blocks: list[Block]) -> dict[str, Any]:
        response = self._response(self._status, blocks)
        if self._asked is not None:
            remember(self._store, response["id"], self._asked, response["output"])
        return response

    def _response(self, status: str, blocks: list[Block]) -> dict[str, Any]:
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
            "output": [self._item(block) for block in blocks],
            "usage": None if status == "in_progress" else counts,
        }


def _scores(block: Block) -> dict[str, Any]:
    return {"logprobs": []} if block.kind == "text" else {}


async def _respond(service: Service, body: ResponseRequest) -> Reply:
    model = service.name(body.model)
    recalled = Recalled.look_up(service.store, body.previous_response_id, body.input_items())
    chat = await service.lane.run(ResponseRequest.translate, body, recalled)
    generation = await service.llm.submit([chat.messages], chat.params)
    writer = _Writer(body, chat, generation, model, service.store)
    return Reply(generation, writer.events() if body.stream else writer.whole, failure=writer.failure)


_ITEMS = (
    {"type": "message", "id": str, "role": "assistant", "content": [{"type": "output_text", "text": str}]},
    {"type": "reasoning", "id": str, "content": [{"type": "reasoning_text", "text": str}]},
    {"type": "function_call", "id": str, "call_id": str, "name": str, "namespace?": str, "arguments": str},
    {"type": "custom_tool_call", "id": str, "call_id": str, "name": str, "namespace?": str, "input": str},
    {"type": "tool_search_call", "id": str, "call_id": str, "execution": "client", "arguments": dict},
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
