"""`POST /v1/completions`."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from infercore.contract import RequestError, Tokenizer, TokenLogprob
from infercore.contract.params import MAX_CHOICES
from infercore.llm import AsyncLLM
from infercore.runtime import Choice, Delta, Generation
from infercore.server.openai.envelope import finite, paced, reply, token_text
from infercore.server.openai.requests import CompletionRequest
from infercore.server.replies import Reply


async def complete(llm: AsyncLLM, model: str, body: CompletionRequest) -> Reply:
    params = body.params(logprobs=body.logprobs, prompt_logprobs=body.logprobs if body.echo else None)
    prompts = _prompts(body.prompt)
    if (answers := len(prompts) * params.n) > MAX_CHOICES:
        raise RequestError(f"The prompts times n make {answers} answers, and the limit is {MAX_CHOICES}.", "prompt")
    tokenizer = llm.tokenizer
    generation = await llm.submit(prompts, params)
    writers = [
        _ChoiceWriter(body, tokenizer, index, prompts[index // params.n], generation.prompts[index // params.n])
        for index in range(answers)
    ]
    choices = (_streamed if body.stream else _whole)(generation, writers)
    return reply(body, generation, choices, model=model, id_prefix="cmpl", kind="text_completion")


def _prompts(prompt: object) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if isinstance(prompt, list) and several else [prompt]
    for each in prompts:
        if not (isinstance(each, str) or (isinstance(each, list) and all(type(token) is int for token in each))):
            raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    return prompts


@dataclass
class _ChoiceWriter:
    """Writes one answer, whole or piece by piece."""

    body: CompletionRequest
    tokenizer: Tokenizer
    index: int
    prompt: str | list[int]
    prompt_tokens: tuple[int, ...]
    offset: int | None = None  # of the next token, in the prompt and the answer together

    async def write(self, piece: Choice | Delta, prompt_logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
        text = piece.text
        scored: list[tuple[int, TokenLogprob | None]] = [(each.token, each) for each in piece.logprobs]
        if self.offset is None:
            prompt = self.prompt if isinstance(self.prompt, str) else await self.tokenizer.decode(self.prompt)
            self.offset = 0 if self.body.echo else len(prompt)
            if self.body.echo:  # nothing predicts the first token, so it has no score
                text = prompt + text
                scored = [(self.prompt_tokens[0], None), *((each.token, each) for each in prompt_logprobs), *scored]
        logprobs = None if self.body.logprobs is None else await self._logprobs(scored, self.offset)
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    async def _logprobs(self, scored: list[tuple[int, TokenLogprob | None]], offset: int) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        async for token, score in paced(scored):
            raw = await self.tokenizer.token_bytes(token)
            top: dict[str, float] = {}
            for other, logprob in (*score.top, (token, score.logprob)) if score else ():
                top.setdefault(token_text(await self.tokenizer.token_bytes(other)), finite(logprob))
            values = token_text(raw), finite(score.logprob) if score else None, top or None, offset
            for column, value in zip(columns.values(), values, strict=True):
                column.append(value)
            if await self._is_shown(token, raw, offset):
                offset += sum(byte & 0xC0 != 0x80 for byte in raw)  # the bytes that begin a character
        self.offset = offset
        return columns

    async def _is_shown(self, token: int, raw: bytes, offset: int) -> bool:
        """A special token is part of the text only where the prompt spelt it out."""
        is_special = bool(raw.strip()) and not await self.tokenizer.decode([token])
        return not is_special or (isinstance(self.prompt, str) and self.prompt.startswith(token_text(raw), offset))


async def _streamed(generation: Generation, writers: list[_ChoiceWriter]) -> AsyncIterator[dict[str, Any]]:
    async for delta in generation:
        choice = await writers[delta.index].write(delta, delta.prompt_logprobs)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice


async def _whole(generation: Generation, writers: list[_ChoiceWriter]) -> AsyncIterator[dict[str, Any]]:
    answers = [(choice, result) for result in await generation.results() for choice in result.choices]
    for writer, (choice, result) in zip(writers, answers, strict=True):
        yield await writer.write(choice, result.prompt_logprobs)
