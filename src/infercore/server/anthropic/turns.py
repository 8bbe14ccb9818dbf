"""Anthropic's turns and their blocks, as the messages of a chat."""

from collections.abc import Callable
from typing import Any

from infercore.contract import RequestError, checks
from infercore.frontend.chat.messages import MAX_MESSAGES, part_text, text_of

_NEED_FIELDS = ("text", "thinking", "tool_use", "tool_result")


class Transcript:
    """A client sends its whole history with every turn, so refusing a block of an unknown type would end it.

    Attributes:
        available: The tools that blocks have loaded or removed, by name, in the order that they first did.
        defined: The tools that blocks have defined, by name.
    """

    def __init__(self, system: str, ignore: Callable[[str], None]) -> None:
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        self.available: dict[str, bool] = {}
        self.defined: dict[str, dict[str, Any]] = {}
        self._ignore = ignore

    def add(self, role: str, content: object, field: str, *, is_strict: bool) -> None:
        """Each tool result is a message of its own, before the rest of its turn. `is_strict` is as for `text_of`."""
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts, thoughts, calls, before = [], [], [], len(self.messages)
        for index, block in enumerate(checks.listed(field, blocks, MAX_MESSAGES)):
            place = f"{field}[{index}]"
            match block:
                case {"type": "thinking", "thinking": str(text)}:
                    thoughts.append(text)
                case {"type": "redacted_thinking"}:
                    pass  # another server's, which only it can read
                case {"type": "tool_use", "id": str(key), "name": str(name), "input": dict(arguments)}:
                    calls.append({"id": key, "function": {"name": name, "arguments": arguments}})
                    self.available.setdefault(name, True)
                case {"type": "tool_result", "tool_use_id": str(key)}:
                    self._add_result(key, block, place)
                case {"type": "tool_addition" | "tool_removal" as kind, "tool": tool}:
                    self._change_tools(kind, tool)
                case {"type": "text", "text": str()} | {"type": "compaction", "content": str()}:
                    parts.append(part_text(block, place, is_strict=is_strict))
                case {"type": str(kind)} if kind not in _NEED_FIELDS:
                    if role == "assistant":  # a hosted tool's work. The model would copy a note in its own turn.
                        self._ignore(f"messages.{kind}")
                    else:
                        parts.append(part_text(block, place, is_strict=is_strict))
                case _:
                    raise RequestError(
                        f"{place} must be a whole block of text, thinking, tool_use or tool_result.", place
                    )
        own = {
            key: value for key, value in (("reasoning_content", "\n".join(thoughts)), ("tool_calls", calls)) if value
        }
        if parts or own or (role != "system" and len(self.messages) == before):
            self.messages.append({"role": role, "content": "\n".join(parts), **own})

    def _add_result(self, key: str, block: dict[str, Any], field: str) -> None:
        text = text_of(content := block.get("content") or "", f"{field}.content")
        for part in content if isinstance(content, list) else ():
            if part.get("type") == "tool_reference" and isinstance(name := part.get("tool_name"), str):
                self.available[name] = True
        self.messages.append(
            {"role": "tool", "tool_call_id": key, "content": "Error: " * bool(block.get("is_error")) + text}
        )

    def _change_tools(self, kind: str, tool: object) -> None:
        match tool:
            case {"type": "tool_reference", "name": str(name)}:
                self.available[name] = kind == "tool_addition"
            case {"type": "tool_definition", "definition": {"name": str(name), "input_schema": _} as definition}:
                self.available[name], self.defined[name] = True, dict(definition)
            case _:
                self._ignore(f"messages.{kind}")
