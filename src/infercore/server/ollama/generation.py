"""`POST /api/chat` and `POST /api/generate`."""

import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from infercore.contract import Tokenizer, TokenLogprob, UnavailableError
from infercore.frontend import Delta, Generation, ToolCall
from infercore.frontend.chat.conventions import has_template
from infercore.frontend.prompts import Prompt
from infercore.server.encoding import EncodedList
from infercore.server.ollama.requests import GenerateRequest, GenerationRequest, OllamaChatRequest
from infercore.server.ollama.wire import ERRORS, name_for, nanoseconds, timestamp, untagged
from infercore.server.openai.chat import logprob_entries
from infercore.server.replies import JSON_LINES, Reply
from infercore.server.routes import Operation, Service

_Fields: TypeAlias = dict[str, Any]


@dataclass
class _Said:
    """Some of an answer, or all. `calls` have their indexes in the whole answer."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[tuple[int, ToolCall]] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    def add(self, delta: Delta, calls_before: int) -> None:
        self.texts += filter(None, [delta.text])
        self.thoughts += filter(None, [delta.reasoning_content])
        self.calls += enumerate(delta.tool_calls, calls_before)
        self.logprobs += delta.logprobs

    def thinking(self) -> _Fields:
        return {"thinking": "".join(self.thoughts)} if self.thoughts else {}

    def as_response(self) -> _Fields:
        return {"response": "".join(self.texts), **self.thinking()}

    def as_message(self) -> _Fields:
        message = {"role": "assistant", "content": "".join(self.texts), **self.thinking()}
        calls = [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": json.loads(call.arguments)}}
            for index, call in self.calls
        ]
        return {"message": message | ({"tool_calls": calls} if calls else {})}


@dataclass(frozen=True, kw_only=True)
class _Answer:
    """`context` is the tokens so far, if the last line is to have them."""

    model: str
    generation: Generation
    tokenizer: Tokenizer
    shape: Callable[[_Said], _Fields]
    is_streamed: bool
    load_seconds: float
    context: list[int] | None = None

    def reply(self) -> Reply:
        async def whole() -> object:
            (line,) = [line async for line in self._lines()]
            return line

        return Reply(self.generation, self._lines() if self.is_streamed else whole, ERRORS.body, as_lines=True)

    async def _lines(self) -> AsyncIterator[_Fields | str]:
        said, calls, reason, started, first = _Said(), 0, None, time.perf_counter(), 0.0
        async for delta in self.generation:
            first, reason = first or time.perf_counter(), delta.finish_reason
            said.add(delta, calls)
            calls += len(delta.tool_calls)
            if self.context is not None:
                self.context.extend(delta.tokens)
            if self.is_streamed and (said.texts or said.thoughts or said.calls):
                yield await self._line(said) | {"done": False}
                said = _Said()
        if reason is None:
            raise UnavailableError("The request was cancelled before its answer was finished.")
        usage, ended = self.generation.usage, time.perf_counter()
        yield await self._line(said) | {
            "done": True,
            "done_reason": "length" if reason == "length" else "stop",
            **({} if self.context is None else {"context": await EncodedList.of_scalars(self.context)}),
            "total_duration": nanoseconds(self.load_seconds + ended - started),
            "load_duration": nanoseconds(self.load_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(first - started),
            "eval_count": usage.completion_tokens,
            "eval_duration": max(nanoseconds(ended - first), 1),  # clients divide by it
        }

    async def _line(self, said: _Said) -> _Fields:
        logprobs = {"logprobs": await logprob_entries(said.logprobs, self.tokenizer)} if said.logprobs else {}
        return _head(self.model) | self.shape(said) | logprobs


def _head(model: str) -> _Fields:
    return {"model": model, "created_at": timestamp(time.time())}


async def _only_loaded(service: Service, body: GenerationRequest, nothing: _Fields) -> _Fields:
    """Asking for nothing loads the model, or with a `keep_alive` of 0 unloads it."""
    if body.wanted_model() is not None:
        return _head(name_for(service, body.model)) | nothing | {"done": True, "done_reason": "load"}
    member = await service.member(untagged(service, body.model))
    await service.pool.unload(member)
    return _head(body.model or member.name) | nothing | {"done": True, "done_reason": "unload"}


def _reply(service: Service, body: GenerationRequest, model: str, generation: Generation, **own: Any) -> Reply:
    settings: _Fields = {"tokenizer": service.llm.tokenizer, "load_seconds": service.load_seconds}
    return _Answer(model=model, generation=generation, is_streamed=body.stream, **settings, **own).reply()


async def _chat(service: Service, body: OllamaChatRequest) -> Reply | _Fields:
    if body.is_empty:
        return await _only_loaded(service, body, _Said().as_message())
    model, (messages, params) = name_for(service, body.model), await service.lane.run(OllamaChatRequest.translate, body)
    return _reply(service, body, model, await service.llm.submit([messages], params), shape=_Said.as_message)


async def _generate(service: Service, body: GenerateRequest) -> Reply | _Fields:
    if body.is_empty:
        return await _only_loaded(service, body, _Said().as_response())
    model, params = name_for(service, body.model), await service.lane.run(GenerateRequest.translate, body)
    is_plain = body.raw or params.suffix or not (body.system or has_template(service.llm.tokenizer))
    prompt: Prompt = body.prompt if is_plain else body.messages()
    if body.context:
        prompt = [*body.context, *await service.llm.tokenize(prompt, params, limit=service.llm.context_length)]
    generation = await service.llm.submit([prompt], params)
    context = None if body.raw else list(generation.prompts[0])
    return _reply(service, body, model, generation, shape=_Said.as_response, context=context)


_COUNTS = (
    "total_duration",
    "load_duration",
    "prompt_eval_count",
    "prompt_eval_duration",
    "eval_count",
    "eval_duration",
)
_DONE = {
    "model": str,
    "created_at": str,
    "done": True,
    "done_reason": ("stop", "length", "load", "unload"),
    "logprobs?": [dict],
    **{f"{name}?": int for name in _COUNTS},
}
_CALL = {"id": str, "function": {"index": int, "name": str, "arguments": dict}}
_CHAT = _DONE | {"message": {"role": "assistant", "content": str, "thinking?": str, "tool_calls?": [_CALL]}}
_GENERATED = _DONE | {"response": str, "thinking?": str, "context?": [int]}

OPERATIONS = [
    Operation("POST", "/api/chat", "The assistant's next turn", _chat, _CHAT, OllamaChatRequest, ERRORS, JSON_LINES),
    Operation(
        "POST", "/api/generate", "An answer to a prompt", _generate, _GENERATED, GenerateRequest, ERRORS, JSON_LINES
    ),
]
