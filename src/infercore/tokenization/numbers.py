"""The tokenizer of a model with random weights and no tokenizer of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infercore.contract import Message, RequestError


@dataclass(frozen=True)
class NumberTokenizer:
    """A token's text is a space and its id."""

    vocab_size: int
    eos_token_ids: frozenset[int] = frozenset()
    bos_token_id: int | None = None

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            return [int(word) for word in text.split()]
        except ValueError:
            raise RequestError("This model has no tokenizer, so its prompts are token ids.", "prompt") from None

    async def decode(self, tokens: Sequence[int]) -> str:
        return "".join(f" {token}" for token in tokens)

    async def token_bytes(self, token: int) -> bytes:
        return f" {token}".encode()

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        return " ".join(message["content"] for message in messages)
