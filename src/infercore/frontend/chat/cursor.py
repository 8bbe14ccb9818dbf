"""A place in text that is still arriving. Readers are generators, which yield when they need more of it."""

from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import TypeAlias, TypeVar

import regex

_Result = TypeVar("_Result")
Reader: TypeAlias = Generator[None, None, _Result]
Sink: TypeAlias = Callable[[str], object]
Found: TypeAlias = "regex.Match[str]"

_REACH = 2048  # the longest match. It bounds what is held back, and so the work for each piece.
_BEHIND = 32  # characters that are kept for look-behinds
TIMEOUT_S = 1.0  # for one search. A pattern may come from a checkpoint.


class Cursor:
    """Nothing is matched while more text could change the match, so the result does not depend on the cuts.

    A pattern that takes too long raises a TimeoutError.

    Attributes:
        reread: How many characters `rewind` has gone back over.
    """

    def __init__(self) -> None:
        self.reread = 0
        self._text, self._position, self._is_last = "", 0, False
        self._mark: int | None = None
        self._since_mark: list[str] = []

    def feed(self, text: str, *, is_last: bool) -> None:
        dropped = max(self._position - _BEHIND, 0)
        self._keep_for_rewind()
        self._text, self._position, self._is_last = self._text[dropped:] + text, self._position - dropped, is_last
        self._mark = self._mark if self._mark is None else self._position

    def mark(self) -> None:
        """Remember this place for `rewind`, instead of any earlier one."""
        self._mark, self._since_mark = self._position, []

    def rewind(self) -> None:
        self._keep_for_rewind()
        read = "".join(self._since_mark)
        if len(read) > self._position:
            self._text, self._position = read + self._text[self._position :], len(read)
        self._position -= len(read)
        self.reread += len(read)
        self.unmark()

    def unmark(self) -> None:
        self._mark, self._since_mark = None, []

    def put_back(self, text: str) -> None:
        """Make `text` the next to be read."""
        self._text = self._text[: self._position] + text + self._text[self._position :]

    def rest(self) -> str:
        """Take all the text that has come."""
        text, self._position = self._text[self._position :], len(self._text)
        return text

    def match(self, pattern: str) -> Reader["Found | None"]:
        """Move past the pattern, if it comes next."""
        whole, unsettled = compiled_pair(pattern)
        while (end := self._position + _REACH) > len(self._text) and not self._is_last:
            if not unsettled.match(self._text, self._position, partial=True, concurrent=False, timeout=TIMEOUT_S):
                break
            yield
        if found := whole.match(self._text, self._position, end, concurrent=False, timeout=TIMEOUT_S):
            self._position = found.end()
        return found

    def expect(self, pattern: str) -> Reader[Found]:
        if found := (yield from self.match(pattern)):
            return found
        raise ValueError("The markup is broken.")

    def until(self, patterns: Sequence[str], sink: Sink) -> Reader["Found | None"]:
        """Give `sink` the text before the first match of any pattern, and move past that. None is the text's end."""
        compiled = [*map(compiled_pair, patterns)]
        while True:
            text, position = self._text, self._position
            matches = [whole.search(text, position, concurrent=False, timeout=TIMEOUT_S) for whole, _ in compiled]
            found = min(filter(None, matches), key=lambda each: (each.start(), -each.end()), default=None)
            end, recent = found.start() if found else len(text), max(position, len(text) - _REACH)
            for _, unsettled in compiled if end >= recent and not self._is_last else ():
                begun = unsettled.search(text, recent, partial=True, concurrent=False, timeout=TIMEOUT_S)
                if begun and begun.start() <= end:
                    end, found = begun.start(), None
            self._position = found.end() if found else end
            if end > position:
                sink(text[position:end])
            if found or self._is_last:
                return found
            yield

    def text_until(self, patterns: Sequence[str]) -> Reader[tuple[str, "Found | None"]]:
        parts: list[str] = []
        found = yield from self.until(patterns, parts.append)
        return "".join(parts), found

    def _keep_for_rewind(self) -> None:
        if self._mark is not None:
            self._since_mark.append(self._text[self._mark : self._position])


def read_whole(text: str, read: Callable[[Cursor], Reader[_Result]]) -> _Result:
    """Run a reader over text that has all come."""
    cursor = Cursor()
    cursor.feed(text, is_last=True)
    try:
        next(read(cursor))
    except StopIteration as stop:
        result: _Result = stop.value
        return result
    raise AssertionError("A reader waits only while more text may come.")


def loosely(markup: str) -> str:
    """Return a pattern for `markup` that allows any white space, or none, in place of its own."""
    return r"\s*".join(map(regex.escape, regex.split(r"\s+", markup)))


@lru_cache(maxsize=1024)
def compiled_pair(pattern: str) -> tuple["regex.Pattern[str]", "regex.Pattern[str]"]:
    """The second can never match whole. It matches partly if the first looks at the text's end before it is sure."""
    return regex.compile(pattern, regex.DOTALL), regex.compile(f"(?>{pattern})(?!)", regex.DOTALL)
