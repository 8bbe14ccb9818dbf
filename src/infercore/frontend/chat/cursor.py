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
_CHARACTERS_KEPT = 8192
_BEHIND = 32  # characters that are kept for look-behinds


class Cursor:
    """Nothing is matched while more text could change the match, so the result does not depend on the cuts.

    A search that takes over `timeout` seconds raises a TimeoutError.

    Attributes:
        reread: How many characters `rewind` has gone back over.
    """

    def __init__(self, timeout: float | None = None) -> None:
        self.reread, self._timeout = 0, timeout
        self._text, self._position, self._is_last = "", 0, False
        self._mark: int | None = None
        self._since_mark: list[str] = []
        self._passage: tuple[_Inert, Sink] | None = None  # while `until` waits with nothing held back

    def pass_on(self, text: str) -> bool:
        """Do all that `feed` and the reader would, and return True, if no match can begin in `text`. Most is so."""
        if self._passage is None or not all(map(self._passage[0].__getitem__, text)):
            return False
        self._passage[1](text)
        if self._mark is not None:
            self._since_mark.append(text)
        return True

    def feed(self, text: str, *, is_last: bool) -> None:
        self._passage = None
        dropped = max(self._position - _BEHIND, 0)
        self._keep_for_rewind()
        self._text, self._position, self._is_last = self._text[dropped:] + text, self._position - dropped, is_last
        self._mark = self._mark if self._mark is None else self._position

    def mark(self) -> None:
        """Remember this place for `rewind`, instead of any earlier one."""
        self._mark, self._since_mark = self._position, []

    def rewind(self) -> None:
        self.put_back(read := self.since_mark())
        self.reread += len(read)

    def since_mark(self) -> str:
        self._keep_for_rewind()
        return "".join(self._since_mark)

    def unmark(self) -> None:
        self._mark, self._since_mark = None, []

    def put_back(self, text: str) -> None:
        """Make `text` the next to be read, and forget the mark."""
        self._text, self._position = text + self._text[self._position :], 0
        self.unmark()

    def rest(self) -> str:
        """Take all the text that has come."""
        text, self._position = self._text[self._position :], len(self._text)
        return text

    def match(self, pattern: str) -> Reader["Found | None"]:
        """Move past the pattern, if it comes next."""
        whole, unsettled = compiled_pair(pattern)
        while (end := self._position + _REACH) > len(self._text) and not self._is_last:
            if not unsettled.match(self._text, self._position, partial=True, concurrent=False, timeout=self._timeout):
                break
            yield
        if found := whole.match(self._text, self._position, end, concurrent=False, timeout=self._timeout):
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
            matches = [whole.search(text, position, concurrent=False, timeout=self._timeout) for whole, _ in compiled]
            found = min(filter(None, matches), key=lambda each: (each.start(), -each.end()), default=None)
            end, recent = found.start() if found else len(text), max(position, len(text) - _REACH)
            for _, unsettled in compiled if end >= recent and not self._is_last else ():
                begun = unsettled.search(text, recent, partial=True, concurrent=False, timeout=self._timeout)
                if begun and begun.start() <= end:
                    end, found = begun.start(), None
            self._position = found.end() if found else end
            if end > position:
                sink(text[position:end])
            if found or self._is_last:
                return found
            if end == len(text) and self._timeout is None:
                self._keep_for_rewind()
                self._passage = _inert(tuple(patterns)), sink
            yield

    def text_until(self, patterns: Sequence[str]) -> Reader[tuple[str, "Found | None"]]:
        parts: list[str] = []
        found = yield from self.until(patterns, parts.append)
        return "".join(parts), found

    def _keep_for_rewind(self) -> None:
        if self._mark is not None:
            self._since_mark.append(self._text[self._mark : self._position])
            self._mark = self._position


class _Inert(dict[str, bool]):
    """For each character that has been asked about, whether no match of the patterns can begin with it."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [compiled_pair(pattern)[0] for pattern in patterns]
        self._looks_behind = any(regex.search(r"\(\?<[=!]|\\[bBAmMG]|(?<!\[)\^", pattern) for pattern in patterns)

    def __missing__(self, character: str) -> bool:
        matches = (each.match(character, partial=True, concurrent=False) for each in self._patterns)
        is_inert = not (self._looks_behind or any(matches))
        if len(self) < _CHARACTERS_KEPT:
            self[character] = is_inert
        return is_inert


_inert = lru_cache(maxsize=64)(_Inert)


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
    """Return a pattern for `markup` that allows any white space, or none, in place of its own and between tags."""
    return r"\s*+".join(map(regex.escape, regex.split(r"\s+|(?<=>)(?=<)", markup)))


@lru_cache(maxsize=1024)
def compiled_pair(pattern: str) -> tuple["regex.Pattern[str]", "regex.Pattern[str]"]:
    """The second can never match whole. It matches partly if the first looks at the text's end before it is sure."""
    return regex.compile(pattern, regex.DOTALL), regex.compile(f"(?>{pattern})(?!)", regex.DOTALL)
