"""How the runtime moves between text and token ids."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

Message: TypeAlias = Mapping[str, Any]
"""One turn of a chat, with at least a `role` and a `content`."""


class Tokenizer(Protocol):
    """Its methods are coroutines because an engine's own `encode` and `decode` may stand behind them."""

    @property
    def vocab_size(self) -> int:
        """One more than the highest id that has text."""

    @property
    def eos_token_ids(self) -> frozenset[int]:
        """Each of these ends an answer."""

    @property
    def bos_token_id(self) -> int | None:
        """The beginning-of-sequence token, if the model has one."""

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Return the ids of `text`, with the model's beginning-of-sequence token at most once."""

    async def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens` without special tokens. Part of a character becomes U+FFFD."""

    async def token_bytes(self, token: int) -> bytes:
        """Return the bytes of one token, which may be special, or only part of a character."""

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """Apply the chat template, ending where the assistant's answer begins. `variables` has `tools` and the like."""
