"""`--tokenizer bytes`: a token for each byte of UTF-8, and ChatML's two markers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from infercore.contract import ConfigError, Message
from infercore.tokenization.escaping import BREAK, Escaper
from infercore.tokenization.template import ChatTemplate
from infercore.tokenization.traits import ChatTraits

NAME = "bytes"

_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"  # Jinja drops a line end that comes last
)


class ByteTokenizer:
    """`description` is `bytes`, or like `bytes:offset=2,im_start=0,im_end=1`. A byte's id is its value plus `offset`.

    The markers follow the bytes by default. They may also take the ids of two bytes, such as control characters.
    """

    bos_token_id = None

    def __init__(self, description: str, embeddings: int, template: str | None = None) -> None:
        pairs = [
            re.fullmatch(r"(offset|im_start|im_end)=(\d{1,9})", each)
            for each in description.partition(":")[2].split(",")
            if each
        ]
        if not all(pairs):
            raise ConfigError(f"Write the tokenizer like {NAME}:offset=2,im_start=0,im_end=1, not {description!r}.")
        given = {pair[1]: int(pair[2]) for pair in pairs if pair}
        self._offset = offset = given.get("offset", 0)
        markers = {_START: given.get("im_start", offset + 256), _END: given.get("im_end", offset + 257)}
        highest = max(offset + 255, *(given.get(name, 0) for name in ("im_start", "im_end")))
        if highest >= embeddings or markers[_START] == markers[_END]:
            raise ConfigError(
                f"{description} needs two distinct markers and ids up to {highest}. The model has {embeddings}."
            )
        # A model with only the bytes has no markers, and so no chat.
        self._markers = {text: token for text, token in markers.items() if token < embeddings}
        self.chat_traits = ChatTraits(escape=Escaper(self._markers), special_tokens=self._markers)
        self._template = ChatTemplate(template or (_CHATML if self._markers == markers else None))
        self.vocab_size = 1 + max(offset + 255, *self._markers.values(), 0)
        self.eos_token_ids = frozenset([markers[_END]] if _END in self._markers else [])

    async def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids: list[int] = []
        for part in re.split(r"(<\|im_(?:start|end)\|>)", text):
            data = part.replace(BREAK, "").encode()
            ids += [self._markers[part]] if part in self._markers else [byte + self._offset for byte in data]
        return ids

    async def decode(self, tokens: Sequence[int]) -> str:
        values = (token - self._offset for token in tokens if token not in self._markers.values())
        return bytes(value for value in values if 0 <= value < 256).decode(errors="replace")

    async def token_bytes(self, token: int) -> bytes:
        marker = next((text.encode() for text, own in self._markers.items() if own == token), None)
        return marker or (bytes([token - self._offset]) if 0 <= token - self._offset < 256 else b"")

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        return self._template.render(messages, variables)
