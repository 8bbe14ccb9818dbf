"""Keeps special tokens that a message spells from being read as tokens."""

import re
import secrets
from collections.abc import Iterable, Sequence
from itertools import groupby

BREAK = secrets.token_hex(8)
"""Put inside a spelling, and left out by `encode`. It is ASCII, to pass through `tojson` and `repr`."""


class Escaper:
    """Breaks each spelling after its leading punctuation, where most tokenizers begin a new word anyway."""

    def __init__(self, tokens: Iterable[str]) -> None:
        parts = sorted(found.groups() for each in tokens if (found := re.fullmatch(r"(.\W*)(.+)", each, re.DOTALL)))
        branches = [
            f"{re.escape(head)}(?={_trie([rest for _, rest in group])})"
            for head, group in groupby(parts, lambda part: part[0])
        ]
        self._pattern = re.compile("|".join(branches) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._pattern.sub(rf"\g<0>{BREAK}", text)


def _trie(words: Sequence[str]) -> str:
    """Return a pattern for any of these sorted words. A vocabulary may have thousands, too many to try in turn."""
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    groups = groupby(words, lambda word: word[0])
    return f"(?:{'|'.join(re.escape(first) + _trie([word[1:] for word in group]) for first, group in groups)})"
