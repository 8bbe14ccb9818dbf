"""Checks a chat's messages, and gives them one form."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from infercore.contract import RequestError

MAX_MESSAGES = MAX_CALLS = 4096


def checked_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Return copies whose `content` is a string, and whose calls have their arguments parsed, as templates expect."""
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"There are {len(messages)} messages, and the limit is {MAX_MESSAGES}.", "messages")
    listed = (message.get("tool_calls") for message in messages if isinstance(message, Mapping))
    if (calls := sum(len(each) for each in listed if isinstance(each, list | tuple))) > MAX_CALLS:
        raise RequestError(f"The messages have {calls} tool calls, and the limit is {MAX_CALLS}.", "messages")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def text_of(content: object, field: str) -> str:
    """Take a string, or a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{field} must be a string or a list of text parts.", field)
    return "\n".join(_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def _part(part: object, field: str) -> str:
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(data)}}:
            return data
    kind, text = (part.get("type"), part.get("text")) if isinstance(part, Mapping) else (None, None)
    if kind not in ("text", "input_text", "output_text", None):
        raise RequestError(
            f"{field} is of type {kind!r:.40}. This model takes only text: no image, audio or file.", field
        )
    if not isinstance(text, str):
        raise RequestError(f'{field} must be like {{"type": "text", "text": "..."}}.', field)
    return text


def _message(message: object, field: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise RequestError(f"{field} needs a string for its role.", f"{field}.role")
    copy = {name: value for name, value in message.items() if value is not None}
    copy["role"] = "system" if role == "developer" else role
    # A turn that only called tools has no content, and a tool may return nothing.
    copy["content"] = text_of(copy.get("content", "" if role in ("assistant", "tool") else None), f"{field}.content")
    if not isinstance(calls := copy.pop("tool_calls", []), list | tuple):
        raise RequestError(f"{field}.tool_calls must be a list.", f"{field}.tool_calls")
    if calls:
        copy["tool_calls"] = [_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return copy


def _call(call: object, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RequestError(f"{field} needs a function with a name.", field)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # another model may have written them
            arguments = json.loads(arguments)
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
