"""A table of tokens' texts, which spares a stream two calls of the decoder for each token."""

import json
from typing import Any

import tokenizers


class PlainTexts(dict[int, str]):
    """What each token adds to any text that ends in a whole character. An entry is made when it is first asked for.

    It is empty for a special token, for part of a character, and for all tokens if the decoder looks at neighbours.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        decoder = tokenizer.decoder
        self._is_local = decoder is not None and _is_local(json.loads(decoder.__getstate__()))

    def __missing__(self, token: int) -> str:
        text = ""
        if self._is_local:  # the first token of a text may lose its space
            once, twice = (self._tokenizer.decode([token] * count, skip_special_tokens=True) for count in (1, 2))
            text = "" if "\ufffd" in twice else twice[len(once) :]
        self[token] = text
        return text


def _is_local(decoder: dict[str, Any]) -> bool:
    """Whether a token's text depends on others only by being the first, or by sharing a character with them."""
    is_joined = False
    for step in decoder.get("decoders", [decoder]):
        match step:
            case {"type": "Fuse"}:
                is_joined = True
            case {"type": "ByteLevel"} if not is_joined:
                is_joined = True
            case {"type": "ByteFallback" | "Metaspace"} if not is_joined:
                pass
            case {"type": "Replace", "pattern": {"String": pattern}} if len(pattern) == 1:
                pass
            case {"type": "Strip", "start": 0 | 1, "stop": 0}:
                pass
            case _:
                return False
    return True
