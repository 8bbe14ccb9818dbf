"""`POST /v1/completions`."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import SkipValidation

from infercore.contract import RequestError, SamplingParams, Tokenizer, TokenLogprob
from infercore.contract.params import MAX_CHOICES
from infercore.frontend import Choice, Delta, Generation
from infercore.frontend.offload import paced
from infercore.frontend.pieces import is_special
from infercore.server.encoding import EncodedList
from infercore.server.openai.envelope import Alternatives, Envelope, GenerationRequest, sketch, token_text
from infercore.server.replies import EventTemplate, Reply, finite
from infercore.server.routes import Operation, Service


class CompletionRequest(GenerationRequest):
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    logprobs: Alternatives | None = None
    echo: bool = False

    def translate(self, defaults: Mapping[str, Any]) -> tuple[list[Any], SamplingParams]:
        params = self.params(defaults, logprobs=self.logprobs, prompt_logprobs=self.logprobs if self.echo else None)
        if self.echo and params.suffix:
            raise RequestError("echo cannot go with suffix.", "suffix")
        return _prompts(self.prompt), params


async def complete(service: Service, body: CompletionRequest) -> Reply:
    model, defaults = service.name(body.model), {"max_tokens": 16}  # OpenAI's
    prompts, params = await service.lane.run(CompletionRequest.translate, body, defaults)
    if (answers := len(prompts) * params.n) > MAX_CHOICES:
        raise RequestError(f"The prompts times n make {answers} answers, and the limit is {MAX_CHOICES}.", "prompt")
    tokenizer = service.llm.tokenizer
    generation = await service.llm.submit(prompts, params)
    shown = [_Prompt(given, tokens) for given, tokens in zip(prompts, generation.prompts, strict=True)]
    writers = [_ChoiceWriter(body, tokenizer, index, shown[index // params.n]) for index in range(answers)]
    envelope = Envelope(body, generation, model=model, id_prefix="cmpl", kind="text_completion")
    if body.stream:
        return Reply(generation, _streamed(generation, writers, envelope))
    return Reply(generation, envelope.whole(_whole(generation, writers)))


def _prompts(prompt: object) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if isinstance(prompt, list) and several else [prompt]
    for each in prompts:
        if not (isinstance(each, str) or (isinstance(each, list) and all(type(token) is int for token in each))):
            raise RequestError("prompt must be a string, a list of token ids, or a list of either.", "prompt")
    return prompts


@dataclass
class _Prompt:
    """One that was `given` as ids is decoded when the first of its answers needs the text."""

    given: str | list[int]
    tokens: tuple[int, ...]
    _decoded: str | None = None

    async def text(self, tokenizer: Tokenizer) -> str:
        if self._decoded is None:
            self._decoded = self.given if isinstance(self.given, str) else await tokenizer.decode(self.given)
        return self._decoded


@dataclass
class _ChoiceWriter:
    """Writes one answer, whole or piece by piece."""

    body: CompletionRequest
    tokenizer: Tokenizer
    index: int
    prompt: _Prompt
    offset: int | None = None  # of the next token, in the prompt and the answer together

    async def write(self, piece: Choice | Delta, prompt_logprobs: Sequence[TokenLogprob]) -> dict[str, Any]:
        text = piece.text
        scored: list[tuple[int, TokenLogprob | None]] = [(each.token, each) for each in piece.logprobs]
        if self.body.echo and piece.end_logprob:  # evaluators ask for one token, and drop the last entry unseen
            scored.append((piece.end_logprob.token, piece.end_logprob))
        if self.offset is None and (self.body.echo or self.body.logprobs is not None):
            prompt = await self.prompt.text(self.tokenizer)
            self.offset = 0 if self.body.echo else len(prompt)
            if self.body.echo:  # nothing predicts the first token, so it has no score
                text = prompt + text
                scored = [(self.prompt.tokens[0], None), *((each.token, each) for each in prompt_logprobs), *scored]
        logprobs = None if self.body.logprobs is None else await self._logprobs(scored, self.offset or 0)
        return self.choice(text, logprobs, piece.finish_reason)

    def choice(self, text: str, logprobs: object = None, finish_reason: str | None = None) -> dict[str, Any]:
        return {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    async def _logprobs(self, scored: list[tuple[int, TokenLogprob | None]], offset: int) -> dict[str, EncodedList]:
        columns = {name: EncodedList() for name in _LOGPROBS}
        async for token, score in paced(scored):
            raw = await self.tokenizer.token_bytes(token)
            top: dict[str, float] = {}
            for other, logprob in (*score.top, (token, score.logprob)) if score else ():
                top.setdefault(token_text(await self.tokenizer.token_bytes(other)), finite(logprob))
            values = token_text(raw), finite(score.logprob) if score else None, top or None, offset
            for column, value in zip(columns.values(), values, strict=True):
                column.extend([value])
            if await self._is_shown(token, raw, offset):
                offset += sum(byte & 0xC0 != 0x80 for byte in raw)  # the bytes that begin a character
        self.offset = offset
        return columns

    async def _is_shown(self, token: int, raw: bytes, offset: int) -> bool:
        """A special token is part of the text only where the prompt spelt it out."""
        is_spelt = isinstance(given := self.prompt.given, str) and given.startswith(token_text(raw), offset)
        return is_spelt or not await is_special(self.tokenizer, token)


async def _streamed(
    generation: Generation, writers: list[_ChoiceWriter], envelope: Envelope
) -> AsyncIterator[dict[str, Any] | str]:
    templates: dict[int, EventTemplate] = {}  # of the answers that have begun, and have no log-probabilities
    async for delta in generation:
        if delta.finish_reason is None and (template := templates.get(delta.index)):
            if delta.text:
                yield template.fill(delta.text)
            continue
        writer = writers[delta.index]
        choice = await writer.write(delta, delta.prompt_logprobs)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield envelope.chunk(choice)
        if writer.body.logprobs is None and delta.finish_reason is None:
            templates[delta.index] = envelope.template(writer.choice)
    for chunk in envelope.last_chunks():
        yield chunk


async def _whole(generation: Generation, writers: list[_ChoiceWriter]) -> AsyncIterator[dict[str, Any]]:
    answers = [(choice, result) for result in await generation.results() for choice in result.choices]
    async for writer, (choice, result) in paced(zip(writers, answers, strict=True)):
        yield await writer.write(choice, result.prompt_logprobs)


_LOGPROBS = {"tokens": [str], "token_logprobs": [(float, None)], "top_logprobs": [(dict, None)], "text_offset": [int]}
REPLY = sketch("text_completion", {"text": str, "logprobs": (_LOGPROBS, None)})

OPERATIONS = [Operation("POST", "/v1/completions", "A continuation of each prompt", complete, REPLY, CompletionRequest)]
