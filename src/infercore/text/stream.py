"""Turns tokens into text as they arrive."""

from collections.abc import Sequence

from infercore.contract import Tokenizer

_UNFINISHED = "\ufffd"
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class StreamDecoder:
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
        for count in range(1, _LONGEST_CHARACTER + 1):
            text = await self._tokenizer.decode(prompt[-count:])
            if text and _UNFINISHED not in text:
                self._window = list(prompt[-count:])
                self._settled, self._given = len(self._window), len(text)
                return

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
