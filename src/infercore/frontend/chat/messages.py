"""Checks a chat's messages, and gives them one form."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from infercore.contract import RequestError

MAX_MESSAGES = MAX_CALLS = 4096
THOUGHT_MARKS = secrets.token_hex(8), secrets.token_hex(8)
"""They enclose a system message's example of reasoning, and stand for the model's own markers."""
_SURROGATE = re.compile("[\ud800-\udfff]")


def checked_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Return copies whose `content` is a string, and whose calls have their arguments parsed, as templates expect."""
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"There are {len(messages)} messages, and the limit is {MAX_MESSAGES}.", "messages")
    listed = (message.get("tool_calls") for message in messages if isinstance(message, Mapping))
    if (calls := sum(len(each) for each in listed if isinstance(each, list | tuple))) > MAX_CALLS:
        raise RequestError(f"The messages have {calls} tool calls, and the limit is {MAX_CALLS}.", "messages")
    last = len(messages) - 1
    return [_message(message, f"messages[{index}]", is_last=index == last) for index, message in enumerate(messages)]


def text_of(content: object, field: str, *, is_strict: bool = False) -> str:
    """Take a string or a list of parts. A note stands for a part that is not text, and U+FFFD for half a character.

    A client sends its history again with every turn, so a refusal of that would end the conversation for good. Only
    the question itself `is_strict`, where those are refused.
    """
    if isinstance(content, str):
        return content if is_strict or content.isascii() else _SURROGATE.sub("\ufffd", content)
    if not isinstance(content, list):
        raise RequestError(f"{field} must be a string or a list of text parts.", field)
    return "\n".join(part_text(part, f"{field}[{index}]", is_strict=is_strict) for index, part in enumerate(content))


def part_text(part: object, field: str, *, is_strict: bool) -> str:
    """Do as `text_of` does, for one part."""
    match part:
        case {"text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text_of(text, field, is_strict=is_strict)
        case {"type": "document", "source": {"type": "text", "data": inner} | {"type": "content", "content": inner}}:
            return text_of(inner, f"{field}.source", is_strict=is_strict)
        case {"type": "search_result", "title": str(title), "source": str(source), "content": inner}:
            return f"{title} ({source})\n{text_of(inner, f'{field}.content', is_strict=is_strict)}"
        case {"type": "compaction", "content": str(summary)}:
            return summary
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is now available."
        case {"type": str(kind)} if kind not in ("text", "input_text", "output_text"):
            if not is_strict:
                return f"[Left out: {kind.removeprefix('input_').removesuffix('_url'):.40}. You can read only text.]"
            message = f"{field} is of type {kind!r:.40}. This model takes only text: no image, audio or file."
            raise RequestError(message, field)
    raise RequestError(f'{field} must be like {{"type": "text", "text": "..."}}.', field)


def _message(message: object, field: str, *, is_last: bool) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise RequestError(f"{field} needs a string for its role.", f"{field}.role")
    copy = {name: value for name, value in message.items() if value is not None}
    copy["role"] = "system" if role == "developer" else role
    # A turn that only called tools has no content, and a tool may return nothing.
    content = copy.get("content", "" if role in ("assistant", "tool") else None)
    if isinstance(content, list) and any(map(_is_thought, content)) and copy["role"] in ("system", "assistant"):
        copy |= _with_thoughts(content, f"{field}.content", is_system=copy["role"] == "system")
    else:
        copy["content"] = text_of(content, f"{field}.content", is_strict=is_last and role != "tool")
    if not isinstance(calls := copy.pop("tool_calls", []), list | tuple):
        raise RequestError(f"{field}.tool_calls must be a list.", f"{field}.tool_calls")
    if calls:
        copy["tool_calls"] = [_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return copy


def _is_thought(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "thinking" and "thinking" in part


def _with_thoughts(parts: list[Any], field: str, *, is_system: bool) -> dict[str, str]:
    """Mistral's clients send reasoning as parts of the content, and its system prompts show an example in one."""
    texts, thoughts = [], []
    for index, part in enumerate(parts):
        if not _is_thought(part):
            texts.append(part_text(part, f"{field}[{index}]", is_strict=False))
        elif is_system:
            texts.append(text_of(part["thinking"], f"{field}[{index}].thinking").join(THOUGHT_MARKS))
        else:
            thoughts.append(text_of(part["thinking"], f"{field}[{index}].thinking"))
    if is_system:
        return {"content": "".join(texts)}
    return {"content": "\n".join(texts), "reasoning_content": "\n".join(thoughts)}


def _call(call: object, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RequestError(f"{field} needs a function with a name.", field)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # another model may have written them
            arguments = json.loads(arguments)
    with suppress(TypeError, ValueError, RecursionError):  # an escape may have spelt half a character
        if _SURROGATE.search(written := json.dumps(arguments, ensure_ascii=False)):
            arguments = json.loads(text_of(written, field))
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
