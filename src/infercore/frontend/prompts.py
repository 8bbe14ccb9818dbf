"""Turns what a caller sent into token ids that the model can take."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

from infercore.contract import Message, RequestError, SamplingParams, Tokenizer, checks
from infercore.contract.errors import ContextLengthError
from infercore.contract.params import amended
from infercore.frontend.chat.breakpoints import shared_beginnings
from infercore.frontend.chat.conventions import Conventions
from infercore.frontend.chat.messages import checked_messages
from infercore.frontend.chat.renderer import Passage, escaper, opens_reasoning, passage_heading, write_chat
from infercore.frontend.chat.tool_choice import offered_tools
from infercore.frontend.infill import find_infill
from infercore.frontend.offload import Lane, paced
from infercore.runtime.sequence import common_length

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
"""Text, token ids, or the messages of a chat."""

# Few tokens are this long and no real text averages it, so longer text is refused without being encoded.
_CHARACTERS_PER_TOKEN = 128
_SLICE, _TOKENS_A_CUT = 2**14, 16  # characters, and the most that a cut between two slices is taken to add
_USUAL_ANSWER = 256


@dataclass(frozen=True)
class EncodedPrompt:
    """The tokens that the model is given.

    Attributes:
        chat: None if the answer carries on plain text.
        is_thinking: The template has opened the model's reasoning.
        reply_start: What the template has written of the answer, if a `response_template` is to read that.
        passages: Where documents were put into a plain prompt. Results leave those tokens out.
        end_ids: Tokens that end an answer to this kind of prompt, beside the usual ones.
        breakpoints: Where later prompts are likely to branch off, if that was asked for.
    """

    tokens: tuple[int, ...]
    chat: Conventions | None = None
    is_thinking: bool = False
    reply_start: str = ""
    passages: range = range(0)
    documents_used: int = 0
    end_ids: frozenset[int] = frozenset()
    breakpoints: tuple[int, ...] = ()

    @property
    def own_tokens(self) -> tuple[int, ...]:
        return self.tokens[: self.passages.start] + self.tokens[self.passages.stop :]

    @property
    def unscored(self) -> int:
        """How many leading positions are followed by none of `own_tokens` but the first."""
        return self.passages.stop - (self.passages.start > 0)


class PromptEncoder:
    """Encodes the prompts of one request, and the documents that they share only once.

    Text of more than `most_tokens` is refused, for no more work than that many take.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        conventions: Callable[[], Awaitable[Conventions]],
        lane: Lane,
        context_length: int,
        most_tokens: float,
    ) -> None:
        self._tokenizer, self._conventions, self._lane = tokenizer, conventions, lane
        self._context_length, self._most_tokens = context_length, most_tokens
        # These go by identity, since comparing documents would cost as much as reading them.
        self._checked: set[int] = set()
        self._blocks: dict[tuple[int, int, bool], list[int] | RequestError] = {}
        self._texts: dict[int, str] = {}

    async def encode(self, prompt: Prompt, params: SamplingParams, *, breakpoints: bool = False) -> EncodedPrompt:
        """Raise a RequestError unless the prompt is well formed. It may be longer than the context."""
        if isinstance(prompt, Mapping | bytes) or not hasattr(prompt, "__len__"):
            raise RequestError("A prompt must be text, a list of token ids or a list of messages.", "prompt")
        items: Sequence[Any] = prompt
        async for document in paced(params.documents):
            if isinstance(document, tuple) and id(document) not in self._checked:
                await self._lane.run(checks.in_vocabulary, "documents", document, self._tokenizer.vocab_size)
                self._checked.add(id(document))
        write: Callable[[int], Awaitable[EncodedPrompt]]
        if len(items) and isinstance(items[0], Mapping):
            write = partial(self._chat, await self._lane.run(checked_messages, items), params, breakpoints)
        else:
            write = partial(self._with_passages, await self._plain(items, params), params)
        return await _with_most_documents(write, params, self._context_length)

    async def _chat(
        self, messages: list[dict[str, Any]], params: SamplingParams, breakpoints: bool, count: int
    ) -> EncodedPrompt:
        if params.suffix is not None:
            raise RequestError("suffix needs a plain prompt, not a chat.", "suffix")
        conventions = (await self._conventions()).for_request(params)
        passages = await self._passages(params.documents[:count])
        write = partial(write_chat, self._tokenizer, conventions)
        text = await self._lane.run(write, messages, params, passages)
        tokens = self._with_bos(await self._ids(text, "messages", special=False), params)
        is_thinking = opens_reasoning(text, messages, params, conventions.reasoning)
        start = template.reply_start(text) if (template := conventions.response_template) else ""
        prompt = EncodedPrompt(
            tokens, conventions, is_thinking, start, documents_used=count, end_ids=conventions.end_ids
        )
        if not breakpoints or len(tokens) > self._context_length:
            return prompt
        render = partial(write, params=amended(params, continue_final_message=False), passages=passages)
        positions = []
        for part in await self._lane.run(partial(shared_beginnings, render=render), text, messages):
            own = tokens if part == text else self._with_bos(await self._ids(part, "messages", special=False), params)
            positions.append(common_length(tokens, own))
        return replace(prompt, breakpoints=tuple(sorted(positions)))

    async def _passages(self, documents: Sequence[Any]) -> list[Passage]:
        if (count := sum(len(each) for each in documents if isinstance(each, tuple))) > self._most_tokens:
            raise self._too_long(f"more than {self._most_tokens} tokens", "documents", count)
        passages: list[Passage] = []
        async for each in paced(documents):
            if isinstance(each, tuple) and id(each) not in self._texts:
                self._texts[id(each)] = await self._tokenizer.decode(each)
            passages.append(each if isinstance(each, Mapping) else {"text": self._texts.get(id(each), each)})
        return passages

    async def _plain(self, prompt: Sequence[Any], params: SamplingParams) -> EncodedPrompt:
        given = {
            "chat_template_kwargs": params.chat_template_kwargs,
            "continue_final_message": params.continue_final_message,
            "tools": offered_tools(params),
            "thinking_budget": params.thinking_budget is not None,
        }
        for name, value in given.items():
            if value:
                raise RequestError(f"{name} needs the messages of a chat, not a plain prompt.", name)
        end_ids: frozenset[int] = frozenset()
        if params.suffix is not None:
            if (infill := await find_infill(self._tokenizer)) is None:
                raise RequestError("This model has no tokens for filling in the middle. Leave out suffix.", "suffix")
            if not isinstance(prompt, str) or params.prompt_logprobs is not None:
                raise RequestError("suffix needs a prompt that is text, and that is not scored.", "suffix")
            prompt, end_ids = infill.layout.format(prefix=prompt, suffix=params.suffix), infill.end_ids
        if len(prompt) == 0 and not params.add_bos:
            raise RequestError("The prompt is empty.", "prompt")
        if isinstance(prompt, str):
            tokens = await self._ids(prompt, "prompt", special=params.add_bos is not False)
        else:
            tokens = await self._lane.run(checks.in_vocabulary, "prompt", prompt, self._tokenizer.vocab_size)
        return EncodedPrompt(self._with_bos(tokens, params), end_ids=end_ids)

    async def _with_passages(self, prompt: EncodedPrompt, params: SamplingParams, count: int) -> EncodedPrompt:
        """Each part is encoded alone, so that the prompt keeps its tokens and a document keeps its ids."""
        block: list[int] = []
        async for number, each in paced(enumerate(params.documents[:count], 1)):
            if (key := (number, id(each), params.parse_special)) not in self._blocks:
                try:
                    self._blocks[key] = await self._block(number, each, params)
                except RequestError as error:
                    self._blocks[key] = error
            if isinstance(known := self._blocks[key], RequestError):
                raise copy(known)
            block += known
            if len(block) > self._context_length:
                break
        start = int(bool(block) and prompt.tokens[:1] == (self._first_token,))
        tokens = (*prompt.tokens[:start], *block, *prompt.tokens[start:])
        return replace(prompt, tokens=tokens, passages=range(start, start + len(block)), documents_used=count)

    async def _block(self, number: int, document: Any, params: SamplingParams) -> list[int]:
        encode = partial(self._ids, field="documents", special=False)
        if isinstance(document, tuple):
            return [*await encode(passage_heading(number, {})), *document, *await encode("\n\n")]
        passage = document if isinstance(document, Mapping) else {"text": str(document)}
        text = f"{passage_heading(number, passage)}{passage['text']}\n\n"
        return await encode(await self._lane.run(escaper(self._tokenizer, params), text))

    async def _ids(self, text: str, field: str, *, special: bool) -> list[int]:
        if len(text) > self._context_length * _CHARACTERS_PER_TOKEN:
            raise self._too_long(f"{len(text)} characters", field, -(-len(text) // _CHARACTERS_PER_TOKEN))
        encode = partial(self._tokenizer.encode, add_special_tokens=special)
        if len(checks.text(field, text)) <= _SLICE:
            tokens = await encode(text)
        else:
            # A tokenizer takes hundreds of bytes for each token, so text that may be too long is counted in slices.
            count = 0
            for start in range(0, len(text), _SLICE) if len(text.encode()) > 2 * self._most_tokens else ():
                count += len(await self._lane.take(partial(encode, text[start : start + _SLICE]))) - _TOKENS_A_CUT
                if count > self._most_tokens:
                    raise self._too_long(f"more than {self._most_tokens} tokens", field, count)
            tokens = await self._lane.take(partial(encode, text))
        is_sound = max(tokens, default=0) < self._tokenizer.vocab_size and min(tokens, default=0) >= 0
        return tokens if is_sound else checks.in_vocabulary(field, tokens, self._tokenizer.vocab_size)

    def _too_long(self, size: str, field: str, least: int) -> RequestError:
        message = f"The prompt has {size}, and the context holds {self._context_length} tokens. Shorten it."
        return ContextLengthError(message, field, least, self._context_length)

    @property
    def _first_token(self) -> int | None:
        """A model with no such token was trained on documents that each followed an end token."""
        bos = self._tokenizer.bos_token_id
        return min(self._tokenizer.eos_token_ids, default=None) if bos is None else bos

    def _with_bos(self, tokens: list[int], params: SamplingParams) -> tuple[int, ...]:
        if not params.add_bos or tokens[:1] == [self._first_token]:
            return tuple(tokens)
        if self._first_token is None:
            raise RequestError("This model has no token to begin a sequence with.", "add_bos")
        return (self._first_token, *tokens)


def check_length(prompt: EncodedPrompt, params: SamplingParams, context_length: int) -> None:
    field = "prompt" if prompt.chat is None else "messages"
    if not prompt.own_tokens:
        raise RequestError("The prompt has no tokens.", field)
    if len(prompt.tokens) + (params.max_tokens != 0) > context_length:
        raise ContextLengthError(
            f"The prompt has {len(prompt.tokens)} tokens, and the context holds {context_length} including the answer. "
            "Shorten the prompt.",
            field,
            len(prompt.tokens),
            context_length,
        )


async def _with_most_documents(
    write: Callable[[int], Awaitable[EncodedPrompt]], params: SamplingParams, context_length: int
) -> EncodedPrompt:
    """Leave room for `max_tokens`, unless that is unset or could never fit."""
    best = await write(0)
    free = context_length - len(best.tokens)
    is_feasible = params.max_tokens is not None and params.max_tokens <= free
    room = context_length - ((params.max_tokens or 0) if is_feasible else min(_USUAL_ANSWER, -(-free // 2)))
    count = most = len(params.documents) if free > 0 else 0  # all of them are tried first
    while best.documents_used < most:
        try:
            attempt = await write(count)
        except ContextLengthError:
            attempt = None
        if attempt is not None and len(attempt.tokens) <= room:
            best = attempt
        else:
            most = count - 1
        count = (best.documents_used + most + 1) // 2
    return best
