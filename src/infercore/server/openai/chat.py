"""`POST /v1/chat/completions`."""

from collections.abc import AsyncIterator, Sequence
from typing import Any

from infercore.contract import Message, RequestError, Tokenizer, TokenLogprob
from infercore.llm import AsyncLLM
from infercore.runtime import Generation
from infercore.server.openai.envelope import finite, paced, reply, token_text
from infercore.server.openai.requests import ChatMessage, ChatRequest
from infercore.server.replies import Reply


async def chat(llm: AsyncLLM, model: str, body: ChatRequest) -> Reply:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise RequestError("max_tokens and max_completion_tokens differ. Give only one.", "max_completion_tokens")
    params = body.params(max_tokens=next(iter(limits), None), logprobs=body.top_logprobs if body.logprobs else None)
    messages = [_message(message, f"messages[{index}].content") for index, message in enumerate(body.messages)]
    tokenizer = llm.tokenizer if body.logprobs else None
    generation = await llm.submit([messages], params)
    choices = (_streamed if body.stream else _whole)(generation, tokenizer)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return reply(body, generation, choices, model=model, id_prefix="chatcmpl", kind=kind)


def _message(message: ChatMessage, field: str) -> Message:
    content = message.content
    if content is None and message.role == "assistant":  # a turn that only called tools
        content = ""
    elif isinstance(content, list):
        content = "\n".join(_text_of(part, f"{field}[{index}]") for index, part in enumerate(content))
    elif not isinstance(content, str):
        raise RequestError(f"{field} must be a string or a list of text parts.", field)
    extra = {name: value for name, value in (message.model_extra or {}).items() if value is not None}
    return {**extra, "role": "system" if message.role == "developer" else message.role, "content": content}


def _text_of(part: object, field: str) -> str:
    kind, text = (part.get("type"), part.get("text")) if isinstance(part, dict) else (None, None)
    if kind not in ("text", None):
        raise RequestError(
            f"{field} is of type {kind!r:.40}. This model takes only text: no image, audio or file.", field
        )
    if not isinstance(text, str):
        raise RequestError(f'{field} must be like {{"type": "text", "text": "..."}}.', field)
    return text


async def _streamed(generation: Generation, tokenizer: Tokenizer | None) -> AsyncIterator[dict[str, Any]]:
    begun: set[int] = set()
    async for delta in generation:
        choice = {"index": delta.index, "logprobs": None, "finish_reason": None}
        if delta.index not in begun:
            begun.add(delta.index)
            yield {**choice, "delta": {"role": "assistant", "content": ""}}
        if delta.text or delta.logprobs:
            yield {**choice, "delta": {"content": delta.text}, "logprobs": await _logprobs(delta.logprobs, tokenizer)}
        if delta.finish_reason:
            yield {**choice, "delta": {}, "finish_reason": delta.finish_reason}


async def _whole(generation: Generation, tokenizer: Tokenizer | None) -> AsyncIterator[dict[str, Any]]:
    (result,) = await generation.results()
    for index, choice in enumerate(result.choices):
        yield {
            "index": index,
            "message": {"role": "assistant", "content": choice.text, "refusal": None},
            "logprobs": await _logprobs(choice.logprobs, tokenizer),
            "finish_reason": choice.finish_reason,
        }


async def _logprobs(logprobs: Sequence[TokenLogprob], tokenizer: Tokenizer | None) -> dict[str, Any] | None:
    if tokenizer is None:
        return None

    async def entry(token: int, logprob: float) -> dict[str, Any]:
        raw = await tokenizer.token_bytes(token)
        return {"token": token_text(raw), "logprob": finite(logprob), "bytes": list(raw)}

    content = []
    async for each in paced(logprobs):
        content.append(
            await entry(each.token, each.logprob) | {"top_logprobs": [await entry(*top) for top in each.top]}
        )
    return {"content": content, "refusal": None}
