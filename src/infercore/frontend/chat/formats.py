"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

Call: TypeAlias = tuple[str, dict[str, Any]]
"""A function's name, and its arguments."""

THINK, END_THINK = "<think>", "</think>"

_PYTHON_TAG, _CALLS, _CALL_ID, _ARGS = "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_BETWEEN_VALUES = re.compile(r"[\s;,]*(?=\{|\[\s*\{)")
_NAMED = re.compile(r"\s*(?:\[TOOL_CALLS\])?([\w.:-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """An answer's calls are `opener`, `before`, the calls with `between` them, and then `after`.

    Attributes:
        sign: Shows in a template's text if it has this format.
        call: One call, with NAME and ARGUMENTS in their places.
        closer: Ends the markup that `opener` begins. Without one, the answer's end does.
        is_bare: Calls are a whole answer, and need no opener.
        markers: The parts that a vocabulary may have as special tokens.
        read: Takes what lies inside the markup. It returns the calls and the rest, or raises a ValueError.
    """

    sign: str
    opener: str
    before: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    between: str = ", "
    after: str = ""
    closer: str = ""
    is_bare: bool = False
    markers: tuple[str, ...]
    read: Callable[[str], tuple[list[Call], str]]

    def write(self, calls: list[tuple[str, Any]]) -> str:
        head, tail = self.call.split("ARGUMENTS")
        each = (head.replace("NAME", name) + json.dumps(value, ensure_ascii=False) + tail for name, value in calls)
        return ("" if self.is_bare else self.opener) + self.before + self.between.join(each) + self.after


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")


_DECODER = json.JSONDecoder(parse_constant=_refuse, strict=False)  # models leave line ends in strings unescaped


def _read_objects(text: str) -> tuple[list[Call], str]:
    """One or more objects, or lists of them, each with a name."""
    objects, position = [], len(text) - len(text.lstrip())
    while True:
        value, end = _DECODER.raw_decode(text, position)
        objects += value if isinstance(value, list) else [value]
        if (gap := _BETWEEN_VALUES.match(text, end)) is None:
            break
        position = gap.end()
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError("A call is an object.")
    return [_call(each.get("name"), _arguments_of(each)) for each in objects], text[end:]


def _arguments_of(call: dict[str, Any]) -> object:
    """None if they may be under some other key."""
    arguments = call.get("arguments", call.get("parameters"))
    return {} if arguments is None and call.keys() <= {"name", "id", "type", "arguments", "parameters"} else arguments


def _read_named(text: str) -> tuple[list[Call], str]:
    calls, position = [], 0
    while head := _NAMED.match(text, position):
        arguments, position = _DECODER.raw_decode(text, head.end())
        calls.append(_call(head[1], arguments))
    if not calls:
        raise ValueError("A call begins with a name.")
    return calls, text[position:]


def _call(name: object, arguments: object) -> Call:
    arguments = _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("A call has a name, and an object for its arguments.")
    return name, arguments


HERMES = ToolFormat(
    sign=r'<tool_call>\s*\{\s*"(name|arguments)"',
    opener="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    read=_read_objects,
)
SMOLLM2 = ToolFormat(
    sign=r"<tool_call>\s*\[",
    opener="<tool_call>",
    before="[",
    after="]</tool_call>",
    closer="</tool_call>",
    markers=HERMES.markers,
    read=_read_objects,
)
LLAMA3 = ToolFormat(
    sign=r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "\w+", "parameters": ',
    opener=_PYTHON_TAG,
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between="; ",
    is_bare=True,
    markers=(_PYTHON_TAG,),
    read=_read_objects,
)
MISTRAL = ToolFormat(
    sign=r"\[TOOL_CALLS\]\s*\[\s*\{", opener=_CALLS, before="[", after="]", markers=(_CALLS,), read=_read_objects
)
MISTRAL_NAMED = ToolFormat(
    sign=r"\[TOOL_CALLS\]\w+(\[CALL_ID\]\w+)?\[ARGS\]",
    opener=_CALLS,
    call=f"NAME{_ARGS}ARGUMENTS",
    between=_CALLS,
    markers=(_CALLS, _CALL_ID, _ARGS),
    read=_read_named,
)
FORMATS = (HERMES, SMOLLM2, LLAMA3, MISTRAL, MISTRAL_NAMED)
