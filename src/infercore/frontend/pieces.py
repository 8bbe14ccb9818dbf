"""The text of single tokens."""

import codecs
from collections.abc import Sequence

from infercore.contract import Tokenizer
from infercore.frontend.offload import paced


async def is_special(tokenizer: Tokenizer, token: int) -> bool:
    """Whether decoding leaves the token out."""
    return bool((await tokenizer.token_bytes(token)).strip()) and not await tokenizer.decode([token])


async def token_of(tokenizer: Tokenizer, marker: str) -> int | None:
    """Return the one token that is `marker`, if there is one. A tokenizer may put a space before it."""
    tokens = await tokenizer.encode(marker, add_special_tokens=False)
    return tokens[-1] if tokens and await tokenizer.token_bytes(tokens[-1]) == marker.encode() else None


async def token_texts(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[str]:
    """Return a string for each token, special ones too. A character belongs to the token that completes it."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(await tokenizer.token_bytes(token)) async for token in paced(tokens)]


async def spelt_out(tokenizer: Tokenizer, tokens: Sequence[int]) -> str:
    """Return what `decode` does, but with the special tokens."""
    special = {token async for token in paced(set(tokens)) if await is_special(tokenizer, token)}
    parts, start = [], 0
    async for index, token in paced(enumerate(tokens)):
        if token in special:
            parts += [await tokenizer.decode(tokens[start:index]), (await tokenizer.token_bytes(token)).decode()]
            start = index + 1
    return "".join(parts) + await tokenizer.decode(tokens[start:])
