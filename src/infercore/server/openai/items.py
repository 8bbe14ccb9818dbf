"""The input items of a Responses request, as the messages of a chat."""

import json
from collections.abc import Callable
from typing import Any

from infercore.contract import RequestError
from infercore.frontend.chat.messages import text_of
from infercore.server.openai.tools import SEARCH, function_name

_CALLS = ("function_call", "custom_tool_call")
_NEED_FIELDS = ("message", *_CALLS, *(f"{kind}_output" for kind in _CALLS))
_ENVELOPE = ("id", "call_id", "status")


class Transcript:
    """The assistant's reasoning, words and calls are items of their own here, and one message in a chat.

    A client sends its whole history with every turn, so refusing an item of an unknown type would end its conversation.

    Attributes:
        loaded: The lists of tools that items have made available.
    """

    def __init__(self, ignore: Callable[[str], None]) -> None:
        self.messages: list[dict[str, Any]] = []
        self.loaded: list[object] = []
        self._ignore = ignore

    def add(self, item: object, field: str, *, is_strict: bool) -> None:
        """`is_strict` is as for `text_of`, if the item is a message."""
        match {"type": "message", **item} if isinstance(item, dict) else None:
            case {"type": "message", "role": "assistant", "content": content}:
                self._say("content", text_of(content, f"{field}.content"))
            case {"type": "message", "role": "system" | "developer" | "user" as role, "content": content}:
                text = text_of(content, f"{field}.content", is_strict=is_strict)
                self.messages.append({"role": role, "content": text})
            case {"type": "reasoning", **rest}:  # with neither, it is another server's, which only that can read
                if parts := rest.get("content") or rest.get("summary"):
                    self._say("reasoning_content", text_of(parts, f"{field}.content"))
            case {"type": "function_call", "call_id": str(key), "name": str(name), "arguments": str(text), **rest}:
                self._call(key, function_name(name, rest.get("namespace")), text)
            case {"type": "custom_tool_call", "call_id": str(key), "name": str(name), "input": str(text), **rest}:
                self._call(key, function_name(name, rest.get("namespace")), {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(key), "output": output}:
                self._result(key, text_of(output, f"{field}.output"))
            case {"type": "tool_search_call", "call_id": str(key), "arguments": arguments}:
                self._call(key, SEARCH, arguments)
            case {"type": "tool_search_output" | "additional_tools", "tools": list(tools), **rest}:
                self.loaded.append(tools)
                if isinstance(answered := rest.get("call_id"), str):
                    self._result(answered, f"These tools are now available: {', '.join(_names(tools)) or 'none'}.")
            case {"type": str(kind), **rest} if kind not in _NEED_FIELDS:
                self._add_unknown(kind, rest, field)
            case _:
                raise RequestError(f"{field} must be a whole message, call, call's output or reasoning.", field)

    def _add_unknown(self, kind: str, item: dict[Any, Any], field: str) -> None:
        """The calls of a tool that is not offered, such as `shell`, still tell the model what has been done."""
        key, own = item.get("call_id"), {name: value for name, value in item.items() if name not in _ENVELOPE}
        if isinstance(key, str) and kind.endswith("_call"):
            self._call(key, kind.removesuffix("_call"), own)
        elif isinstance(key, str) and kind.endswith("_call_output"):
            match own.get("output"):
                case {"type": str()} as part:
                    self._result(key, text_of([part], f"{field}.output"))
                case output:
                    self._result(key, output if isinstance(output, str) else json.dumps(own, ensure_ascii=False))
        elif isinstance(content := item.get("content"), str | list):
            self.messages.append({"role": "user", "content": text_of(content, f"{field}.content")})
        else:
            self._ignore(f"input.{kind}")

    def _turn(self) -> dict[str, Any]:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _say(self, key: str, text: str) -> None:
        self._turn()[key] = "\n".join(filter(None, (self._turn().get(key), text)))

    def _call(self, key: str, name: str, arguments: object) -> None:
        self._turn().setdefault("tool_calls", []).append(
            {"id": key, "function": {"name": name, "arguments": arguments}}
        )

    def _result(self, key: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": key, "content": text})


def _names(tools: list[Any], namespace: str | None = None) -> list[str]:
    names = []
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(name), "tools": list(members)}:
                names += _names(members, name)
            case {"name": str(name)}:
                names.append(function_name(name, namespace))
    return names
