"""A checkpoint's `response_template`, which describes its replies as regions, and the parser that follows one."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from infercore.frontend.chat.calls import give_calls
from infercore.frontend.chat.cursor import Cursor, Found, Reader, compiled_pair
from infercore.frontend.chat.parser import OutputParser, Reasoning
from infercore.frontend.chat.reading import TextStream
from infercore.frontend.chat.response_content import KINDS, TIMEOUT_S, parse_content, transformed
from infercore.frontend.chat.schemas import Schema, argument_types, typed

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
FAULTS = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError, TimeoutError)
"""What a template that is wrong, or that does not fit a reply, may raise."""

_CALLS = "tool_calls"
_MOST_FIELDS, _LONGEST_PATTERN, _MOST_REPEATS = 16, 1000, 10_000  # compiling writes out each repeat
_PROMPT_END = 2**14  # characters in which the reply's start is looked for


@dataclass(frozen=True)
class _Field:
    name: str
    opener: str | None
    closer: str | None
    spec: Mapping[str, Any]


class ResponseTemplate:
    """One that cannot be followed raises one of `FAULTS`.

    Attributes:
        reasoning: Its markers, if they are plain text.
    """

    def __init__(self, spec: Any) -> None:
        if spec.get("version", 1) != 1 or not 0 < len(spec["fields"]) <= _MOST_FIELDS:
            raise ValueError(f"it must be of version 1, with 1 to {_MOST_FIELDS} fields")
        self._anchor = _pattern(spec, "start_anchor") or "(?!)"
        self.fields = [
            _Field(name, _pattern(each, "open"), _pattern(each, "close"), each) for name, each in spec["fields"].items()
        ]
        self.reasoning: Reasoning | None = None
        for field in self.fields:
            if field.spec.get("content", "text") not in KINDS or (field.name == _CALLS and field.opener is None):
                raise ValueError(f"its field {field.name!r:.40} is of an unknown kind")
            _pattern(field.spec.get("content_args", {}), "tag")
            opener, closer = field.spec.get("open"), field.spec.get("close")
            if field.name in REASONING_FIELDS and isinstance(opener, str) and isinstance(closer, str):
                self.reasoning = Reasoning(opener.strip() or opener, closer.strip() or closer)

    def has(self, *names: str) -> bool:
        return any(field.name in names for field in self.fields)

    def reply_start(self, prompt: str) -> str:
        """Return the part of the reply that the prompt has written."""
        text, (anchor, _) = prompt[-_PROMPT_END:], compiled_pair(self._anchor)
        try:
            return text[max((found.end() for found in anchor.finditer(text, timeout=TIMEOUT_S)), default=len(text)) :]
        except TimeoutError:
            return ""


def _pattern(spec: Mapping[str, Any], key: str) -> str | None:
    pattern = spec.get(f"{key}_pattern")
    if (given := spec.get(key)) is not None:
        texts = sorted([given] if isinstance(given, str) else given, key=len, reverse=True)
        pattern = "|".join(map(re.escape, texts))
    if pattern is None:
        return None
    repeats = math.prod(max(int(count), 1) for count in re.findall(r"(?<!\\)\{(\d+)", pattern))
    if not 0 < len(pattern) <= _LONGEST_PATTERN or repeats > _MOST_REPEATS:
        raise ValueError(f"its {key} is empty or too large")
    try:
        compiled_pair(pattern)
    except Exception as error:  # the library raises several kinds
        raise ValueError(f"its {key} is no regular expression: {error}") from None
    return str(pattern)


class TemplateParser(OutputParser):
    """A call is given when its region closes. Fields other than reasoning and calls are content."""

    def __init__(
        self, template: ResponseTemplate, tools: Mapping[str, Schema], *, parallel: bool, reply_start: str = ""
    ) -> None:
        super().__init__(tools, Cursor(TIMEOUT_S), parallel=parallel)
        self._regions = {field.opener: field for field in template.fields if field.opener is not None}
        self._leftover = next((field for field in template.fields if field.opener is None), None)
        self._content.trim()
        self.push(reply_start)

    def _answer(self) -> Reader[None]:
        cursor, leftover = self._cursor, self._leftover
        patterns = [*self._regions, *([leftover.closer] if leftover and leftover.closer else [])]
        sink = self._stream(leftover).add if leftover else len
        while found := (yield from cursor.until(patterns, sink)):
            closed, text = None, ""
            if (field := self._regions.get(found.re.pattern)) is not None:
                closers = [field.closer] if field.closer else []
                if field.name == _CALLS or not found[0]:
                    text, closed = yield from cursor.text_until(closers)
                if field.name == _CALLS:
                    self._give(field, found, text, closed)
                else:
                    (stream := self._stream(field)).trim(str(field.spec.get("join", "\n")))
                    stream.add(text)
                    if found[0]:
                        yield from cursor.until(closers, stream.add)
                    stream.trim()
            if not (found[0] or text or (closed and closed[0])):  # it would match here for ever
                return

    def _stream(self, field: _Field) -> TextStream:
        return self._reasoning if field.name in REASONING_FIELDS else self._content

    def _give(self, field: _Field, opened: Found, text: str, closed: "Found | None") -> None:
        groups = [*opened.groupdict().items(), *(closed.groupdict().items() if closed else ())]
        scope = {name: value for name, value in groups if value is not None}
        kind, options = field.spec.get("content", "text"), field.spec.get("content_args", {})
        try:
            if closed is None and field.closer and kind in ("xml-inline", "kv-lines"):
                raise ValueError("It was cut off, and may lack arguments.")
            value, layout = parse_content(text, kind, options), field.spec.get("transform")
            if field.spec.get("transform_each"):
                value = [transformed(layout, scope | item) for item in value]
            elif layout is not None:
                value = transformed(layout, scope | {"content": value})
            calls = [each.get("function", each) for each in (value if isinstance(value, list) else [value])]
            for call in calls if kind in ("xml-inline", "kv-lines") and "value_parser_by" not in options else ():
                self._type(call.get("arguments", {}), self._tools[call["name"]])
            give_calls([(call["name"], call.get("arguments")) for call in calls], self._tools, self._calls)
        except FAULTS:
            self._content.add(opened[0] + text + (closed[0] if closed else ""))

    @staticmethod
    def _type(arguments: dict[str, Any], parameters: Schema) -> None:
        for key, value in arguments.items():
            if isinstance(value, str) and (types := argument_types(parameters, key)):
                arguments[key] = typed(value, types)
