"""The tokenizer of an engine that brings its own `encode` and `decode`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from infercore.contract import InferenceEngine, Message, Shard
from infercore.tokenization.escaping import BREAK
from infercore.tokenization.traits import ChatTraits


@dataclass(frozen=True, kw_only=True)
class EngineTokenizer:
    """An engine knows nothing of end tokens or chat, so those come from the model."""

    engine: InferenceEngine
    shard: Shard
    vocab_size: int
    eos_token_ids: frozenset[int]
    template: Callable[[Sequence[Message], Mapping[str, Any] | None], str]
    bos_token_id: int | None = None
    chat_traits: ChatTraits | None = None

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = []
        for part in text.split(BREAK):
            more = np.ravel(await self.engine.encode(self.shard, part)).tolist()
            ids += more[1:] if ids and more[:1] == [self.bos_token_id] else more
        return ids[1:] if ids[:2] == [self.bos_token_id] * 2 else ids

    async def decode(self, tokens: Sequence[int]) -> str:
        return await self.engine.decode(self.shard, np.array(tokens, dtype=np.int64))

    async def token_bytes(self, token: int) -> bytes:
        return (await self.decode([token]) or self._special_texts.get(token, "")).encode()

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        return self.template(messages, variables)

    @cached_property
    def _special_texts(self) -> dict[int, str]:
        """`decode` leaves them out, and reasoning and calls may lie between them."""
        return {token: text for text, token in (self.chat_traits or ChatTraits()).special_tokens.items()}
