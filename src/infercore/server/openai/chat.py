"""`POST /v1/chat/completions`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, SkipValidation

from infercore.contract import Message, RequestError, SamplingParams, Tokenizer, TokenLogprob
from infercore.frontend import Generation, ToolCall
from infercore.frontend.chat.messages import MAX_MESSAGES, text_of
from infercore.frontend.offload import paced
from infercore.server.bodies import Count, Object, Text
from infercore.server.encoding import EncodedList
from infercore.server.openai.envelope import Alternatives, Envelope, GenerationRequest, sketch, token_text
from infercore.server.replies import EventTemplate, Reply, finite
from infercore.server.routes import Operation, Service


class ChatMessage(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None


Messages: TypeAlias = Annotated[list[ChatMessage], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatRequest(GenerationRequest):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: str | None = None
    thinking: SkipValidation[dict[str, Any] | None] = None

    def translate(self, defaults: Mapping[str, Any]) -> tuple[list[Message], SamplingParams]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        variables = effort_variables(self.reasoning_effort)
        match self.thinking:
            case {"type": str(kind), **rest}:  # as the APIs of DeepSeek and GLM take it
                variables = (variables or {}) | {"enable_thinking": kind != "disabled"}
                for name in rest:
                    self.ignore(f"thinking.{name}")
            case other if other is not None:
                self.ignore("thinking")
        params = self.params(
            defaults,
            max_tokens=self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            chat_template_kwargs=variables,
        )
        messages = [dict(message) for message in self.messages]
        if params.tools and (content := messages[-1]["content"]):  # an agent would send a refused image again
            messages[-1]["content"] = text_of(content, f"messages[{len(messages) - 1}].content")
        return [*messages], params


def effort_variables(effort: str | None) -> dict[str, Any] | None:
    """Only a template can tell a model how much to reason, and these are the two names that templates use."""
    return None if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}


async def _chat(service: Service, body: ChatRequest) -> Reply:
    model, (messages, params) = service.name(body.model), await service.lane.run(ChatRequest.translate, body, {})
    tokenizer = service.llm.tokenizer if body.logprobs else None
    generation = await service.llm.submit([messages], params)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    envelope = Envelope(body, generation, model=model, id_prefix="chatcmpl", kind=kind)
    if body.stream:
        return Reply(generation, _streamed(generation, tokenizer, envelope))
    return Reply(generation, envelope.whole(_whole(generation, tokenizer)))


async def _streamed(
    generation: Generation, tokenizer: Tokenizer | None, envelope: Envelope
) -> AsyncIterator[dict[str, Any] | str]:
    def choice(index: int, delta: dict[str, Any], **changes: object) -> dict[str, Any]:
        return {"index": index, "logprobs": None, "finish_reason": None, "delta": delta, **changes}

    @cache
    def template(index: int, key: str) -> EventTemplate:
        return envelope.template(lambda text: choice(index, {key: text}))

    @cache
    def call_template(index: int, call: int) -> EventTemplate:
        return envelope.template(
            lambda text: choice(index, {"tool_calls": [{"index": call, "function": {"arguments": text}}]})
        )

    calls: dict[int, int | None] = {}  # the latest call of each answer that has begun
    async for delta in generation:
        if (index := delta.index) not in calls:
            calls[index] = None
            yield envelope.chunk(choice(index, {"role": "assistant", "content": ""}))
        if delta.reasoning_content:
            yield template(index, "reasoning_content").fill(delta.reasoning_content)
        if tokenizer is not None and (delta.text or delta.logprobs):
            logprobs = await _logprobs(delta.logprobs, tokenizer)
            yield envelope.chunk(choice(index, {"content": delta.text}, logprobs=logprobs))
        elif delta.text:
            yield template(index, "content").fill(delta.text)
        for piece in delta.tool_call_deltas:
            if piece.index == calls[index]:
                yield call_template(index, piece.index).fill(piece.arguments)
            else:
                calls[index], begun = piece.index, ToolCall(piece.id, piece.name, piece.arguments)
                yield envelope.chunk(choice(index, {"tool_calls": [{"index": piece.index, **begun.to_dict()}]}))
        if delta.finish_reason:
            yield envelope.chunk(choice(index, {}, finish_reason=delta.finish_reason))
    for chunk in envelope.last_chunks():
        yield chunk


async def _whole(generation: Generation, tokenizer: Tokenizer | None) -> AsyncIterator[dict[str, Any]]:
    (result,) = await generation.results()
    async for index, choice in paced(enumerate(result.choices)):
        yield {
            "index": index,
            "message": choice.message | {"refusal": None},
            "logprobs": await _logprobs(choice.logprobs, tokenizer),
            "finish_reason": choice.finish_reason,
        }


async def _logprobs(logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    return None if tokenizer is None else {"content": await logprob_entries(logprobs, tokenizer), "refusal": None}


async def logprob_entries(logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer) -> EncodedList:
    async def entry(token: int, logprob: float) -> dict[str, Any]:
        raw = await tokenizer.token_bytes(token)
        return {"token": token_text(raw), "logprob": finite(logprob), "bytes": list(raw)}

    entries = (
        await entry(each.token, each.logprob) | {"top_logprobs": [await entry(*top) for top in each.top]}
        async for each in paced(logprobs)
    )
    return await EncodedList.of(entries)


_CALL = {"id": str, "type": "function", "function": {"name": str, "arguments": str}}
_MESSAGE = {"role": "assistant", "content": (str, None), "reasoning_content?": str, "tool_calls?": [_CALL]}
_ENTRY = {"token": str, "logprob": float, "bytes": [int]}
_LOGPROBS = {"content": [{**_ENTRY, "top_logprobs": [_ENTRY]}]}
_REPLY = sketch("chat.completion", {"message": _MESSAGE, "logprobs": (_LOGPROBS, None)})

OPERATIONS = [Operation("POST", "/v1/chat/completions", "The assistant's next turn", _chat, _REPLY, ChatRequest)]
