"""Reads values as models write them, and writes them as JSON while they arrive."""

import json
import re
from collections.abc import Mapping
from typing import Any

from infercore.frontend.chat.cursor import Cursor, Reader, Sink, read_whole

_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_MAX_DEPTH = 200
_SCALAR = r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?|[Tt]rue|[Ff]alse|null|None"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ESCAPE = r"""\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["'\\/bfnrt])"""
_BARE_KEY = r"""[^\s:,{}\[\]"'][^:,{}\[\]"'\n]*"""


class ValueReader:
    """It takes JSON, and its usual slips: Python's literals, bare keys, a last comma, raw line ends, unknown escapes.

    `quotes` has further ways to open a string, with what closes each. Those strings have no escapes.
    What it cannot read raises a ValueError.
    """

    def __init__(self, cursor: Cursor, quotes: Mapping[str, str]) -> None:
        self._cursor, self._quotes = cursor, quotes
        self._quote = "|".join([*map(re.escape, quotes), '"', "'"])

    def value(self, write: Sink, depth: int = 0) -> Reader[None]:
        if depth > _MAX_DEPTH:
            raise ValueError("The value is nested too deeply.")
        found = yield from self._cursor.expect(rf"\s*+(?:({self._quote})|([{{\[])|({_SCALAR}))")
        quote, bracket, scalar = found.groups()
        if scalar:
            write(dumped(json.loads(_PYTHON_WORDS.get(scalar, scalar))))
            return
        write(bracket or '"')
        if quote:
            yield from self._string(quote, lambda text: write(escaped(text)))
        else:
            yield from (self.members if bracket == "{" else self._items)(write, depth + 1)
        write({"{": "}", "[": "]"}.get(bracket, '"'))

    def whole(self) -> Reader[Any]:
        parts: list[str] = []
        yield from self.value(parts.append)
        return json.loads("".join(parts))

    def members(self, write: Sink, depth: int = 0) -> Reader[set[str]]:
        """Read the rest of an object that has been opened, write what lies between its braces, and return its keys."""
        keys: set[str] = set()
        while (key := (yield from self.key(is_first=not keys))) is not None:
            write(key_text(key, keys))
            yield from self.value(write, depth)
        return keys

    def key(self, *, is_first: bool) -> Reader[str | None]:
        """Read up to an object's next value. None is the object's end."""
        comma, parts = "" if is_first else r",\s*+", list[str]()
        found = yield from self._cursor.expect(rf"\s*+(?:(,?\s*+\}})|{comma}(?:({self._quote})|({_BARE_KEY})))")
        if found[1]:
            return None
        if found[2]:
            yield from self._string(found[2], parts.append)
        yield from self._cursor.expect(r"\s*+:")
        return "".join(parts) if found[2] else found[3].rstrip()

    def _items(self, write: Sink, depth: int) -> Reader[None]:
        is_first = True
        while not (yield from self._cursor.match(r"\s*+,?\s*+\]")):
            if not is_first:
                yield from self._cursor.expect(r"\s*+,")
                write(", ")
            yield from self.value(write, depth)
            is_first = False

    def _string(self, quote: str, sink: Sink) -> Reader[None]:
        end = re.escape(self._quotes.get(quote, quote))
        patterns = [f"(?P<end>{end})" if quote in self._quotes else f"(?P<end>{end})|{_ESCAPE}"]
        while found := (yield from self._cursor.until(patterns, sink)):
            if found["end"]:
                return
            sink("'" if found[0] == "\\'" else json.loads(f'"{found[0]}"'))
        raise ValueError("A string is not closed.")


def load(text: str, quotes: Mapping[str, str] | None = None) -> Any:
    """Return the one value that `text` is, or raise a ValueError."""

    def read(cursor: Cursor) -> Reader[Any]:
        value = yield from ValueReader(cursor, quotes or {}).whole()
        yield from cursor.expect(r"\s*+\Z")
        return value

    return read_whole(text, read)


def key_text(key: str, keys: set[str]) -> str:
    """Return the JSON that precedes a value in an object that has `keys` so far, and add this one to them."""
    comma = ", " if keys else ""
    keys.add(key)
    return f"{comma}{dumped(key)}: "


def dumped(value: object) -> str:
    return _ENCODER.encode(value).encode(errors="backslashreplace").decode()  # half of a surrogate pair stays an escape


def escaped(text: str) -> str:
    """Return `text` as a part of a JSON string."""
    return dumped(text)[1:-1]
