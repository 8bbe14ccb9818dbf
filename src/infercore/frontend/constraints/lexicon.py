"""A whole vocabulary as bytes, for finding tokens by their text."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from infercore.contract import Tokenizer
from infercore.frontend.offload import paced
from infercore.frontend.pieces import is_special


class Lexicon:
    """`pieces` has each token's bytes, and none for a special token."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = pieces
        self.special = frozenset(token for token, piece in enumerate(pieces) if not piece)
        self.longest = max(map(len, pieces), default=0)
        self._ranked = sorted(range(len(pieces)), key=pieces.__getitem__)
        self._joined = b"\xff".join(pieces)  # no UTF-8 has that byte, so no match spans two pieces
        self._starts = list(accumulate((len(piece) + 1 for piece in pieces), initial=0))

    @classmethod
    async def of(cls, tokenizer: Tokenizer) -> "Lexicon":
        tokens = paced(range(tokenizer.vocab_size))
        pieces = [b"" if await is_special(tokenizer, i) else await tokenizer.token_bytes(i) async for i in tokens]
        return await asyncio.to_thread(cls, pieces)

    def starting_with(self, text: bytes) -> list[int]:
        first, end = (bisect_left(self._ranked, each, key=self.pieces.__getitem__) for each in (text, text + b"\xff"))
        return self._ranked[first:end]

    def containing(self, text: bytes) -> list[int]:
        tokens: list[int] = []
        position = 0
        while (position := self._joined.find(text, position)) >= 0:
            tokens.append(bisect_right(self._starts, position) - 1)
            position = self._starts[tokens[-1] + 1]
        return tokens

    def count_after(self, tokens: Sequence[int], texts: Sequence[bytes]) -> int:
        """Count the last of `tokens` that lie wholly after every occurrence of `texts`."""
        pieces = [self.pieces[token] for token in tokens]
        joined = b"".join(pieces)
        end = max((found + len(text) for text in texts if (found := joined.rfind(text)) >= 0), default=0)
        return len(tokens) - bisect_left(list(accumulate(map(len, pieces), initial=0)), end)
