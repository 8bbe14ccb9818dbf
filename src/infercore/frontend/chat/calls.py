"""Reads tool calls by their `ToolFormat`, and passes on their arguments as they are written."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from infercore.frontend.chat.cursor import Cursor, Found, Reader, Sink, loosely
from infercore.frontend.chat.formats import NAME
from infercore.frontend.chat.schemas import Schema, argument_types, named_arguments, typed
from infercore.frontend.chat.values import ValueReader, dumped, escaped, key_text, load
from infercore.plugins import ToolFormat

FENCE = r"(?:```(?:json|tool_call|tool_code)?\s*+)?"
"""Models put one around JSON out of habit."""

_ENVELOPE = {"id", "call_id", "tool_call_id", "type"}
_MOST_CLOSERS = 1024  # that one call's strings may hold, in a format that is read whole


class CallSink(Protocol):
    """Gets `begin`, then the JSON between the arguments' braces in pieces, then `end` unless the call is broken."""

    def begin(self, name: str) -> None: ...
    def write(self, text: str) -> None: ...
    def end(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Patterns:
    """A format's markup, as leniently as it can be read.

    Attributes:
        first: From the opener to the first call's arguments, or to its object if calls are JSON objects.
        further: The same, from the end of a call.
        last: What follows the last call.
        name_keys: Empty unless calls are JSON objects.
    """

    first: str
    further: str
    last: str
    tail: str = ""
    key: str = ""
    value_end: str = ""
    name_keys: tuple[str, ...] = ()
    argument_keys: tuple[str, ...] = ()


def _patterns_of(layout: ToolFormat) -> Patterns:
    opener, closer = re.escape(layout.opener), re.escape(layout.closer)
    before_name, before_arguments, tail = layout.call_parts
    if layout.read is not None:
        return Patterns(first=opener, further="(?!)", last="")
    if keys := re.match(r'\{.*"(\w+)": ?"NAME".*"(\w+)": ?ARGUMENTS', layout.call):
        return Patterns(
            first=rf"{opener}\s*+{FENCE}(?:\[\s*+(?=[{{\]])|(?=\{{))",
            further=r"[\s;,]*(?:\]\s*+\[\s*+)?(?=\{)",
            last=rf"[\s\]}}]*(?:(?:```\s*+)?{closer or '(?!)'})?",
            name_keys=(keys[1], "name"),
            argument_keys=(keys[2], "arguments", "parameters"),
        )
    key = value_end = ""
    call_end = rf"\s*+{loosely(tail.strip())}" if tail.strip() else rf"(?=\s*+{closer})"
    if layout.argument:
        before_key, before_value, after = layout.argument_parts
        key = rf"{loosely(before_key.strip())}(?P<key>[^<>\n]{{1,256}}?){loosely(before_value.strip())}"
        key += _optional_space(before_value[len(before_value.rstrip()) :])
        space, ending = after[: -len(after.lstrip())], rf"{closer or '(?!)'}|\Z"
        # A value may hold its own closing tag, and a model may leave that out.
        value_end = _optional_space(space) + loosely(after.strip())
        value_end += rf"(?=\s*+(?:{key.replace('?P<key>', '?:')}|{call_end}|{ending}))"
        if space:
            value_end += rf"|(?P<unclosed>{re.escape(space)})(?={key}|{loosely(tail.strip())}\s*+(?:{ending}))"
    head = rf"\s*+{loosely(before_name.strip())}\s*+{NAME}{loosely(before_arguments.rstrip())}"
    is_apart = layout.opener in layout.between  # each call has markup of its own
    return Patterns(
        first=layout.head or rf"{opener}\s*+{loosely(layout.before.strip())}{head}",
        further="(?!)" if is_apart else rf"\s*+{loosely(layout.between.strip())}{layout.head or head}",
        last=rf"\s*+(?:{loosely(layout.after.strip()) or '(?!)'}|{closer})",
        tail=call_end,
        key=key,
        value_end=value_end,
    )


def _optional_space(space: str) -> str:
    return f"(?:{re.escape(space)})?" if space else ""


class CallReader:
    """`tools` has the schema of each function's parameters, by its name. Any other name makes a call broken."""

    def __init__(self, cursor: Cursor, layout: ToolFormat, tools: Mapping[str, Schema], *, forgives: bool) -> None:
        self._cursor, self._layout, self._tools, self._forgives = cursor, layout, tools, forgives
        self._closer = re.escape(layout.closer) or "(?!)"
        self._values = ValueReader(cursor, {layout.quote: layout.quote} if layout.quote else {})

    @cached_property
    def patterns(self) -> Patterns:
        return _patterns_of(self._layout)

    def call(self, head: Found, sink: CallSink) -> Reader[None]:
        """Read on from a match of `first` or `further`. A broken call raises a ValueError."""
        if self._layout.read is not None:
            yield from self._read_whole(sink)
        elif not self.patterns.name_keys:
            yield from self._named_call(head["name"], sink)
        elif not (yield from self._cursor.match(r"(?=\])")):  # or else the list is empty
            yield from self.json_call(sink, needs_arguments=False)

    def json_call(self, sink: CallSink, *, needs_arguments: bool) -> Reader[None]:
        """Read a JSON object with a name. Its arguments are streamed if they follow the name."""
        cursor, values, closer = self._cursor, self._values, self._closer
        name_keys = self.patterns.name_keys or ("name",)
        argument_keys = self.patterns.argument_keys or ("arguments", "parameters")
        name, others = None, dict[str, Any]()
        streamed: set[str] | None = None
        yield from cursor.expect(r"\{")
        while key := (yield from values.key(is_first=name is None and not others)):
            if key in name_keys and name is None:
                name = self._known((yield from values.whole()))
            elif key in argument_keys and name and streamed is None and (yield from cursor.match(r"\s*+\{")):
                sink.begin(name)
                streamed = yield from values.members(sink.write)
            elif (
                name
                and streamed is not None
                and key in named_arguments(self._tools[name]).keys() - streamed - _ENVELOPE
            ):
                sink.write(key_text(key, streamed))  # a brace came too soon
                yield from values.value(sink.write)
            elif key in argument_keys or key in _ENVELOPE or streamed is not None:
                others[key] = yield from values.whole()
            else:
                raise ValueError("The arguments may be under some other key.")
            if streamed is not None and (yield from cursor.match(rf"(?=\s*+{closer})")):  # the last brace is left out
                break
        given = [others[key] for key in argument_keys if key in others]
        if streamed is not None:
            sink.end()
        elif needs_arguments and not given:
            raise ValueError("It may be any other object.")
        else:
            give_calls([(name, given[0] if given else None)], self._tools, sink)

    def _named_call(self, name: str, sink: CallSink) -> Reader[None]:
        self._known(name)
        if self._layout.argument:
            sink.begin(name)
            yield from self._tagged_arguments(self._tools[name], sink)
        else:
            yield from self._cursor.expect(rf"\s*+{FENCE}\{{")
            sink.begin(name)
            yield from self._values.members(sink.write)
            yield from self._cursor.match(self.patterns.tail)
        sink.end()

    def _tagged_arguments(self, parameters: Schema, sink: CallSink) -> Reader[None]:
        cursor, patterns, keys = self._cursor, self.patterns, set[str]()
        while found := (yield from cursor.match(rf"\s*+{patterns.key}")):
            sink.write(key_text(key := found["key"].strip(), keys))
            to_come = named_arguments(parameters).keys() - keys
            yield from self._unquoted_value(argument_types(parameters, key), to_come, sink)
        yield from cursor.expect(rf"{patterns.tail}|(?=\s*+{self._closer})")

    def _unquoted_value(self, types: set[str], to_come: set[str], sink: CallSink) -> Reader[None]:
        """What is sure to be a string, an array or an object is streamed. The rest is typed once it is whole."""
        cursor, kinds = self._cursor, types - {"null"}
        if kinds == {"string"} and not ("null" in types and (yield from cursor.match(r"(?=null|None)"))):
            sink.write('"')
            yield from self._unquoted_text(to_come, lambda text: sink.write(escaped(text)))
            sink.write('"')
        elif kinds and kinds <= {"array", "object"} and (yield from cursor.match(r'\s*+(?=[\[{]\s*+["{])')):
            yield from self._values.value(sink.write)
            yield from cursor.expect(rf"\s*?(?:{self.patterns.value_end})")
        else:
            parts: list[str] = []
            yield from self._unquoted_text(to_come, parts.append)
            sink.write(dumped(typed("".join(parts), types)))

    def _unquoted_text(self, to_come: set[str], sink: Sink) -> Reader[None]:
        """Without its closing tag, a value ends only where the call does, or where an argument `to_come` begins."""
        while found := (yield from self._cursor.until([self.patterns.value_end], sink)):
            groups = found.groupdict()
            if not groups.get("unclosed") or (self._forgives and (not groups["key"] or groups["key"] in to_come)):
                return
            sink(found[0])
        raise ValueError("A value is not closed.")

    def _read_whole(self, sink: CallSink) -> Reader[None]:
        """The markup is read again at each closer, since one may be in a string."""
        layout, markup, reread = self._layout, "", 0
        for _ in range(_MOST_CLOSERS):
            text, closed = yield from self._cursor.text_until([self._closer])
            markup += text
            try:
                calls, rest = layout.read(markup)  # type: ignore[misc]
                if layout.closer and rest.strip():
                    raise ValueError("There is more in the markup than calls.")
                give_calls(calls, self._tools, sink)
            except (ValueError, RecursionError):
                if not closed:
                    break
                reread += len(markup)
                markup += layout.closer
            else:
                self._cursor.put_back(rest)
                return
        self._cursor.reread += reread
        raise ValueError("The markup is broken.")

    def _known(self, name: object) -> str:
        if not (isinstance(name, str) and name in self._tools):
            raise ValueError("There is no such function.")
        return name


def give_calls(calls: list[tuple[Any, Any]], tools: Mapping[str, Schema], sink: CallSink) -> None:
    """Pass on calls that have been read whole, or raise a ValueError and pass on none."""
    checked = []
    for name, given in calls:
        arguments = {} if given in (None, "") else load(given) if isinstance(given, str) else given
        if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
            raise ValueError("A call has a function's name, and an object for its arguments.")
        checked.append((name, dumped(arguments)))
    for name, text in checked:
        sink.begin(name)
        sink.write(text[1:-1])
        sink.end()
