"""Turns tokens into text as they arrive."""

from collections.abc import Mapping, Sequence

from infercore.contract import Tokenizer

_UNFINISHED = "\ufffd"
# A character has at most 4 tokens. The longer context is for a prompt that ends inside one.
_CONTEXT_LENGTHS = (1, 2, 3, 4, 16)
_LONGEST_WINDOW, _SHORTENED_WINDOW, _LONGEST_UNFINISHED = 48, 8, 3


class Detokenizer:
    """Gives each character once, when it is whole. One that the answer never finishes is left out.

    A token's text can depend on what precedes it (a leading space, say). So each token is decoded in
    a window that begins with the last tokens whose text was given out. Most tokens need no window: a tokenizer
    that has `plain_texts` knows what they add to any text that ends in a whole character.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._settled = 0  # tokens at the start of the window that are only context
        self._given = 0  # characters of the window's text that are not new
        self._plain: Mapping[int, str] | None = getattr(tokenizer, "plain_texts", None)
        self._is_whole = False  # the window has text, which is all given out
        self._latest: int | None = None  # a plain token that has yet to replace the window

    async def follow(self, prompt: Sequence[int]) -> None:
        """Decode what comes next as a continuation of `prompt`."""
        for count in _CONTEXT_LENGTHS:
            self._window = list(prompt[-count:])
            text = await self._tokenizer.decode(self._window)
            if text and _UNFINISHED not in text:
                self._settled = len(self._window)
                self._is_whole = self._plain is not None
                break
        self._given = len(text.rstrip(_UNFINISHED))

    def may_spell(self, characters: frozenset[str], tokens: Sequence[int]) -> bool:
        """Whether the text of some token has one of these, or cannot be known without decoding."""
        for token in tokens:
            if self._plain is None or not (text := self._plain[token]) or not characters.isdisjoint(text):
                return True
        return False

    def push_plain(self, tokens: Sequence[int]) -> str:
        """Do as `push` does for each, if none needs decoding. Otherwise do nothing, and return an empty string."""
        text = ""
        for token in tokens:
            if not (self._is_whole and (new := self._plain[token])):  # type: ignore[index]
                return ""
            text += new
        if text:
            self._latest = token
        return text

    async def push(self, token: int) -> str:
        """Return the text that `token` completes, which may be empty."""
        if new := self.push_plain((token,)):
            return new
        if self._latest is not None:
            await self._settle([self._latest])
        self._window.append(token)
        text = await self._tokenizer.decode(self._window)
        new = text.rstrip(_UNFINISHED)[self._given :]
        if not (new or await self._tokenizer.decode([token, token])):  # it is special, and no later text depends on it
            self._window.pop()
            return ""
        self._given += len(new)
        self._is_whole = False
        if new and not text.endswith(_UNFINISHED):
            await self._settle(self._window[self._settled :])
            self._is_whole = self._plain is not None
        elif len(self._window) > _LONGEST_WINDOW:
            return new + await self._shorten(len(text) - self._given)
        return new

    async def _shorten(self, held: int) -> str:
        """Return those of the `held` replacement characters that are too far back for any token to finish."""
        await self._settle(self._window[-_SHORTENED_WINDOW:])
        kept = min(held, _LONGEST_UNFINISHED, self._given)
        self._given, self._settled = self._given - kept, 0
        return _UNFINISHED * (held - kept)

    async def _settle(self, window: list[int]) -> None:
        self._window, self._settled, self._latest = window, len(window), None
        self._given = len(await self._tokenizer.decode(window))
