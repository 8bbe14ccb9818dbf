"""The parts of an answer, as an output parser gives them."""

import secrets
import string
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_ID_LENGTH = 9  # the only one that every built-in format accepts


@dataclass(frozen=True)
class ToolCall:
    """A call of one of the request's tools. `arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str

    def to_dict(self) -> dict[str, Any]:
        """The call in OpenAI's form."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a call's `arguments`. The pieces of one call come in a row, and `index` counts the calls begun.

    A call that is cut off, or turns out to be broken, has pieces but no `ToolCall`. They never make up whole JSON.
    """

    index: int
    id: str
    name: str
    arguments: str


@dataclass
class Reading:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    pieces: list[ToolCallDelta] = field(default_factory=list)


class TextStream:
    """Holds back the white space at its end, which is left out if markup follows."""

    def __init__(self) -> None:
        self._parts: list[str] = []
        self._space: list[str] = []
        self._trims = self._has_words = False

    @property
    def is_at_line_start(self) -> bool:
        return not self._has_words or "\n" in "".join(self._space)

    def add(self, text: str) -> None:
        if self._trims:
            text = text.lstrip()
            self._trims = not text
        if words := text.rstrip():
            self._parts += [*self._space, words]
            self._space, self._has_words = [], True
        if len(words) < len(text):
            self._space.append(text[len(words) :])

    def trim(self, gap: str = "\n") -> None:
        """Leave out the white space on both sides of this place. Between two texts, `gap` takes its place."""
        self._space, self._trims = [gap * self._has_words], True

    def take(self, *, with_space: bool) -> str:
        if with_space and not self._trims:
            self._parts, self._space = self._parts + self._space, []
        text, self._parts = "".join(self._parts), []
        return text


class CallStream:
    """A `CallSink` that gives calls their ids, and keeps what has come of them until it is taken. It keeps `most`."""

    def __init__(self, most: float, on_end: Callable[[], None]) -> None:
        self._count, self._most, self._on_end = 0, most, on_end
        self._current = -1, "", ""  # its index, id and name
        self._arguments: list[str] = []
        self._given = 0  # of `_arguments`
        self._calls: list[ToolCall] = []
        self._pieces: list[ToolCallDelta] = []

    @property
    def begun(self) -> int:
        return self._current[0] + 1

    @property
    def is_full(self) -> bool:
        return self._count >= self._most

    def begin(self, name: str) -> None:
        self._cut_piece()
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
        self._current = self._current[0] + 1, call_id, name
        self._arguments, self._given = ["{"], 0

    def write(self, text: str) -> None:
        self._arguments.append(text)

    def end(self) -> None:
        self.write("}")
        if not self.is_full:
            self._cut_piece()
            self._calls.append(ToolCall(*self._current[1:], "".join(self._arguments)))
            self._count += 1
            self._on_end()

    def take(self) -> tuple[list[ToolCall], list[ToolCallDelta]]:
        self._cut_piece()
        taken, self._calls, self._pieces = (self._calls, self._pieces), [], []
        return taken

    def _cut_piece(self) -> None:
        if self._given < len(self._arguments) and not self.is_full:
            self._pieces.append(ToolCallDelta(*self._current, "".join(self._arguments[self._given :])))
            self._given = len(self._arguments)


class CallDraft:
    """A `CallSink` for calls that count only if nothing else follows them."""

    def __init__(self) -> None:
        self.calls: list[tuple[str, str]] = []
        self._name, self._arguments = "", list[str]()

    def begin(self, name: str) -> None:
        self._name, self._arguments = name, []

    def write(self, text: str) -> None:
        self._arguments.append(text)

    def end(self) -> None:
        self.calls.append((self._name, "".join(self._arguments)))
