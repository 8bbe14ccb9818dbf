"""Turns what a caller sent into token ids that the model can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from infercore.contract import Message, RequestError, Tokenizer

Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
"""Text, token ids, or the messages of a chat."""

# Few tokens are this long and no real text averages it, so longer text is refused without being encoded.
_CHARACTERS_PER_TOKEN = 128


@dataclass(frozen=True)
class EncodedPrompt:
    """`is_chat` tells whether the answer begins a new turn, or carries on the prompt's own text."""

    tokens: tuple[int, ...]
    is_chat: bool = False


async def encode_prompt(prompt: Prompt, tokenizer: Tokenizer, context_length: int, *, generates: bool) -> EncodedPrompt:
    """Raise a RequestError unless the prompt is well formed and, if it `generates`, leaves room for a token."""
    if isinstance(prompt, Mapping | bytes) or not hasattr(prompt, "__len__"):
        raise RequestError("A prompt must be text, a list of token ids or a list of messages.", "prompt")
    if len(prompt) == 0:
        raise RequestError("The prompt is empty.", "prompt")
    items: Sequence[Any] = prompt
    is_chat = isinstance(items[0], Mapping)
    field = "messages" if is_chat else "prompt"
    if is_chat or isinstance(prompt, str):
        text = prompt if isinstance(prompt, str) else tokenizer.render_chat(_checked_messages(items))
        _check_text(text, context_length, field)
        items = await tokenizer.encode(text, add_special_tokens=not is_chat)
    if len(items) == 0:
        raise RequestError("The prompt has no tokens.", field)
    if len(items) + generates > context_length:
        raise RequestError(
            f"The prompt has {len(items)} tokens, and the context holds {context_length} including the answer. "
            "Shorten the prompt.",
            field,
            "context_length_exceeded",
        )
    for token in items:
        if not isinstance(token, Integral) or isinstance(token, bool) or not 0 <= int(token) < tokenizer.vocab_size:
            raise RequestError(
                f"Token ids run from 0 to {tokenizer.vocab_size - 1}, and {token!r:.40} is not one.", field
            )
    return EncodedPrompt(tuple(map(int, items)), is_chat)


def _checked_messages(messages: Sequence[Any]) -> Sequence[Message]:
    for index, message in enumerate(messages):
        for key in ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(key), str):
                raise RequestError(f"messages[{index}] needs a string for its {key}.", f"messages[{index}].{key}")
    return messages


def _check_text(text: str, context_length: int, field: str) -> None:
    if len(text) > context_length * _CHARACTERS_PER_TOKEN:
        raise RequestError(
            f"The prompt has {len(text)} characters, and the context holds {context_length} tokens. Shorten it.",
            field,
            "context_length_exceeded",
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"The prompt is not valid Unicode at character {error.start}.", field) from None
