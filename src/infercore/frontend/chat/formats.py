"""The built-in tool-call formats."""

import json
import re
from typing import Any, NoReturn

from infercore.plugins.tool_format import Call, ToolFormat

THINK, END_THINK = "<think>", "</think>"

_PYTHON_TAG, _CALLS, _CALL_ID, _ARGS = "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_BETWEEN_VALUES = re.compile(r"[\s;,]*(?=\{|\[\s*\{)")
_NAMED = re.compile(r"\s*(?:\[TOOL_CALLS\])?([\w.:-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}.")


_DECODER = json.JSONDecoder(parse_constant=_refuse, strict=False)  # models leave line ends in strings unescaped


def read_objects(text: str) -> tuple[list[Call], str]:
    """Read one or more JSON objects, or lists of them, each with a name."""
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
    name="hermes",
    sign=r'<tool_call>\s*\{\s*"(name|arguments)"',
    opener="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    closer="</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
)
SMOLLM2 = ToolFormat(
    name="smollm2",
    sign=r"<tool_call>\s*\[",
    opener="<tool_call>",
    before="[",
    after="]</tool_call>",
    closer="</tool_call>",
    markers=HERMES.markers,
)
LLAMA3 = ToolFormat(
    name="llama3",
    sign=r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "\w+", "parameters": ',
    opener=_PYTHON_TAG,
    call='{"name": "NAME", "parameters": ARGUMENTS}',
    between="; ",
    is_bare=True,
    markers=(_PYTHON_TAG,),
    one_call_per_message=True,
)
MISTRAL = ToolFormat(
    name="mistral",
    sign=r"\[TOOL_CALLS\]\s*\[\s*\{",
    opener=_CALLS,
    before="[",
    after="]",
    markers=(_CALLS,),
    id_length=9,
)
MISTRAL_NAMED = ToolFormat(
    name="mistral-named",
    sign=r"\[TOOL_CALLS\]\w+(\[CALL_ID\]\w+)?\[ARGS\]",
    opener=_CALLS,
    call=f"NAME{_ARGS}ARGUMENTS",
    between=_CALLS,
    markers=(_CALLS, _CALL_ID, _ARGS),
    read=_read_named,
    id_length=9,
)
FORMATS = (HERMES, SMOLLM2, LLAMA3, MISTRAL, MISTRAL_NAMED)
