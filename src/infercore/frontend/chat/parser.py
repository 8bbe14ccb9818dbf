"""The streaming output parser: it divides a chat's answer into reasoning, content and tool calls."""

import json
import secrets
import string
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from infercore.frontend.chat.formats import END_THINK, THINK, read_objects
from infercore.frontend.stops import certain_length
from infercore.plugins import ToolFormat

_ID_LENGTH = 9  # the only one that every built-in format accepts
# Markup is read again at each closer, and from each opener, until it parses. In an answer that loops on a broken call
# that takes cubic time, so once failed readings have covered this many characters, the rest is content.
_MAX_MISREAD = 2**24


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


class OutputParser:
    """The parts do not depend on how the text is cut. White space around reasoning and calls is left out.

    A call is given once it is whole, because markup that never parses must come back as content.

    Attributes:
        call_count: How many calls it has given.
        is_done: The one call that was allowed has come, and the rest does not count.
    """

    def __init__(
        self, tool_format: ToolFormat, names: Collection[str], *, parallel: bool, is_thinking: bool, may_think: bool
    ) -> None:
        self.call_count = 0
        self.is_done = False
        self._format, self._names, self._parallel = tool_format, names, parallel
        self._state = self._thought if is_thinking else self._start if may_think else self._opening
        self._held = ""
        self._trims = is_thinking  # whether white space that comes next is dropped
        self._opener, self._searched = "", 0
        self._misread = 0

    @property
    def is_transparent(self) -> bool:
        """Whether all further text would come back at once as content, so that it need not be pushed."""
        return self._state == self._content and not (self._names or self._trims or self._held)

    def push(self, text: str, *, is_last: bool = False) -> Reading:
        reading, held, self._held = Reading(), self._held, ""
        is_idle = text.isspace() and held[-1:].isspace() and not is_last  # a long run is not stripped at every push
        held += text  # with no other reference to it, it grows in place
        self._held = held
        while not (self.is_done or is_idle) and self._state(reading, is_last):
            pass
        return reading

    # Each state uses up what it can of the held text, and returns whether it has passed on to another.

    def _start(self, _: Reading, is_last: bool) -> bool:
        if (text := self._held.lstrip()).startswith(THINK):
            self._held, self._state, self._trims = text.removeprefix(THINK), self._thought, True
        elif THINK.startswith(text) and not is_last:
            return False
        else:
            self._state = self._opening
        return True

    def _thought(self, reading: Reading, is_last: bool) -> bool:
        text, is_closed = self._until(END_THINK, is_last)
        reading.reasoning += text
        if is_closed:
            self._held, self._state, self._trims = self._held.lstrip().removeprefix(END_THINK), self._opening, True
        return is_closed

    def _opening(self, _: Reading, is_last: bool) -> bool:
        self._state = self._content
        if self._names and self._format.is_bare:
            if not (text := self._held.lstrip()) and not is_last:
                self._state = self._opening
                return False
            if text.startswith("{"):
                self._opener, self._state = "", self._markup
        return True

    def _content(self, reading: Reading, is_last: bool) -> bool:
        text, is_opened = self._until(self._format.opener if self._names else "", is_last)
        reading.content += text
        if is_opened:
            self._opener, self._searched, self._state = self._format.opener, 0, self._markup
        return is_opened

    def _markup(self, reading: Reading, is_last: bool) -> bool:
        begin, closer = self._held.index(self._opener) + len(self._opener), self._format.closer
        while self._names and closer and (end := self._held.find(closer, max(begin, self._searched))) >= 0:
            self._searched = end + len(closer)  # this one may be in a string
            if self._take_calls(reading, self._held[begin:end], self._searched):
                return True
        if self._names and not is_last:
            self._searched = max(self._searched, len(self._held) - len(closer))
            return False
        if not (self._names and self._take_calls(reading, self._held[begin:], len(self._held))):
            reading.content += self._held[:begin].lstrip() if self._trims else self._held[:begin]
            self._held, self._state, self._trims = self._held[begin:], self._content, self._trims and not begin
        return True

    def _take_calls(self, reading: Reading, markup: str, end: int) -> bool:
        try:
            found, rest = (self._format.read or read_objects)(markup)
            calls = [(name, _dumped(arguments)) for name, arguments in found]
            is_sound = not (self._format.closer and rest.strip()) and all(name in self._names for name, _ in calls)
        except (ValueError, RecursionError):
            is_sound = False
        if not is_sound:
            self._misread += len(markup)
            if self._misread > _MAX_MISREAD:
                self._names = ()
            return False
        for name, arguments in calls if self._parallel else calls[:1]:
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
            reading.calls.append(ToolCall(call_id, name, arguments))
            reading.pieces.append(ToolCallDelta(self.call_count, call_id, name, arguments[:-1]))
            reading.pieces.append(ToolCallDelta(self.call_count, call_id, name, "}"))
            self.call_count += 1
        self.is_done = bool(calls) and not self._parallel
        self._held, self._state, self._trims = rest + self._held[end:], self._content, True
        return True

    def _until(self, marker: str, is_last: bool) -> tuple[str, bool]:
        """Take the text that is certain to lie before `marker` and its white space. Say whether the marker is next."""
        held = self._held.lstrip() if self._trims else self._held
        found = held.find(marker) if marker else -1
        if found < 0 and (is_last or not marker):
            text = held
        else:
            text = held[: found if found >= 0 else certain_length(held, [marker])].rstrip()
        self._held, self._trims = held[len(text) :], self._trims and not text
        return text, found >= 0


def _dumped(arguments: object) -> str:
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace").decode()  # half of a surrogate pair stays an escape
