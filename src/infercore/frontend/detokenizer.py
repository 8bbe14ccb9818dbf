"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from infercore.contract import Tokenizer

_UNFINISHED = "\ufffd"
# A character has at most 4 tokens. The longer context is for a prompt that ends inside one.
_CONTEXT_LENGTHS = (1, 2, 3, 4, 16)


class Detokenizer:
    """Gives each character once, when it is whole. One that the answer never finishes is left out.

    A token's text can depend on what precedes it (a leading space, say). So each token is decoded in
    a window that begins with the last tokens whose text was given out.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._settled = 0  # tokens at the start of the window that are only context
        self._given = 0  # characters of the window's text that are not new

    async def follow(self, prompt: Sequence[int]) -> None:
        """Decode what comes next as a continuation of `prompt`."""
        for count in _CONTEXT_LENGTHS:
            self._window = list(prompt[-count:])
            text = await self._tokenizer.decode(self._window)
            if text and _UNFINISHED not in text:
                self._settled = len(self._window)
                break
        self._given = len(text.rstrip(_UNFINISHED))

    async def push(self, token: int) -> str:
        """Return the text that `token` completes, which may be empty."""
        self._window.append(token)
        text = await self._tokenizer.decode(self._window)
        new = text.rstrip(_UNFINISHED)[self._given :]
        self._given += len(new)
        if new and not text.endswith(_UNFINISHED):
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._given = len(await self._tokenizer.decode(self._window))
        return new
