"""The tokenizer of a checkpoint."""

import asyncio
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from infercore.contract import Message
from infercore.tokenization.escaping import BREAK, Escaper
from infercore.tokenization.plain_texts import PlainTexts
from infercore.tokenization.template import ChatTemplate
from infercore.tokenization.traits import ChatTraits

logger = logging.getLogger(__name__)

# More characters or tokens go to a thread, so that it does not hold up other requests' streams.
_INLINE_LENGTH = 2000
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BARRED = re.compile(r"<[|\uff5c].*>|<.*[|\uff5c]>")


class HuggingFaceTokenizer:
    """`config` is the content of `tokenizer_config.json`. Its end token, and the template's, join `eos_token_ids`."""

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        config: Mapping[str, Any],
        templates: Mapping[str, str],
        eos_token_ids: Iterable[int],
        embeddings: int,
    ) -> None:
        self._tokenizer = tokenizer
        # A tokenizer.json saved during training may ask for these, and would cut or pad prompts silently.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        steps = [pre_tokenizers.Split(BREAK, "removed"), tokenizer.pre_tokenizer]  # they follow the search for tokens
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
        self._response_template = config.get("response_template")
        special = _special_tokens(config)
        self._template = ChatTemplate(templates.get("default"), special)
        self._tool_template = (
            ChatTemplate(templates["tool_use"], special) if "tool_use" in templates else self._template
        )
        ids = {name: self._tokenizer.token_to_id(text) for name, text in special.items()}
        self._added: dict[int, Any] = self._tokenizer.get_added_tokens_decoder()
        self.bos_token_id: int | None = ids.get("bos_token")
        known = max(self._tokenizer.get_vocab_size(False), max(self._added, default=0) + 1)
        self.vocab_size: int = min(known, embeddings)  # a fine-tune may add a token that the model has no row for
        stated = frozenset(i for i in (*eos_token_ids, ids.get("eos_token")) if i is not None)
        self._between_turns = self._encode(self._template.between_turns(), add_special_tokens=False)
        self.eos_token_ids = stated | self._end_of_turn(stated)
        if fault := self._template.fault:
            logger.warning("The model's chat template has %s. Only plain prompts work without --chat-template.", fault)

    @cached_property
    def plain_texts(self) -> PlainTexts:
        return PlainTexts(self._tokenizer)

    @cached_property
    def chat_traits(self) -> ChatTraits:
        special = {added.content: token for token, added in self._added.items() if added.special}
        # Some vocabularies do not mark the tokens that end one turn and begin the next as special.
        turns = (self._added[token].content for token in self._between_turns if token in self._added)
        # Nor other control tokens, which have a bar. Tags like `<tool_call>` stay tokens, since prompts teach them.
        barred = (added.content for added in self._added.values() if _BARRED.fullmatch(added.content))
        escape = Escaper({*special, *barred, *(text for text in turns if not text.isspace())})
        return ChatTraits(escape=escape, special_tokens=special, response_template=self._response_template)

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if len(text) <= _INLINE_LENGTH:
            return self._encode(text, add_special_tokens)
        return await asyncio.to_thread(self._encode, text, add_special_tokens)

    def encode_each(self, inputs: Sequence[str | tuple[str, str]]) -> list[tokenizers.Encoding]:
        """Encode texts, or pairs of them, with their special tokens and token types. It blocks."""
        return list(self._tokenizer.encode_batch(inputs))

    async def decode(self, tokens: Sequence[int]) -> str:
        if len(tokens) <= _INLINE_LENGTH:
            return str(self._tokenizer.decode(tokens, skip_special_tokens=True))
        # Unlike decode, decode_batch lets go of the GIL.
        return str((await asyncio.to_thread(self._tokenizer.decode_batch, [tokens], skip_special_tokens=True))[0])

    async def token_bytes(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added and self._added[token].special:
            return piece.encode()
        if alphabet := self._byte_alphabet:  # the decoder leaves a token alone if any character is not of the alphabet
            return b"".join(map(alphabet.__getitem__, piece)) if set(piece) <= alphabet.keys() else piece.encode()
        if byte := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        has_tools = (variables or {}).get("tools") is not None
        return (self._tool_template if has_tools else self._template).render(messages, variables)

    def _end_of_turn(self, stated: frozenset[int]) -> frozenset[int]:
        """Return the special token that follows an answer in the template, unless one of `stated` ends that turn.

        Harmony ends a last answer with one token, and an earlier one with another, which also ends its reasoning.
        """
        last = self._encode(self._template.after_last_answer(), add_special_tokens=False)[:1]
        if not stated.isdisjoint([*self._between_turns, *last]):
            return frozenset()
        for token in self._between_turns:
            if token in self._added and self._added[token].special and token < self.vocab_size:
                return frozenset([token])
            if self._tokenizer.decode([token]).strip():
                break
        return frozenset()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike encode, encode_batch lets go of the GIL.
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.bos_token_id] * 2 and encoding.sequence_ids[0] is None
        return ids[1:] if doubled else ids

    @cached_property
    def _byte_alphabet(self) -> dict[str, bytes]:
        """The byte that each character of a byte-level vocabulary stands for. Empty for other vocabularies."""
        decoder = self._tokenizer.decoder
        if decoder is None or decoder.decode(["a", "\u0120"]) != "a ":
            return {}
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = sorted(set(range(0x100)) - set(printable))
        alphabet = {chr(byte): bytes([byte]) for byte in printable}
        return alphabet | {chr(0x100 + i): bytes([byte]) for i, byte in enumerate(others)}


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    named = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
