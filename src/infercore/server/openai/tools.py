"""The tools of a Responses request, which the model sees as plain functions."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from infercore.contract import RequestError, checks
from infercore.contract.structures import MAX_TOOLS

SEARCH = "tool_search"
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INPUT_OPENER = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# The first half of a surrogate pair waits for the second.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?:d[89ab]..\\u....|(?!d[89ab])....))*', re.IGNORECASE)


@dataclass(frozen=True)
class Origin:
    """The tool that a function stands for. `kind` is `function`, `custom` or `tool_search`."""

    kind: str
    name: str
    namespace: str | None = None


class Toolbox:
    """The functions to offer. A hosted tool is left out, and `ignore` is told.

    Attributes:
        origins: By the function's name.
    """

    def __init__(self, tools: object, loaded: Iterable[object], ignore: Callable[[str], None]) -> None:
        """A deferred tool waits until it is among those that the conversation has `loaded`, if a search can do that."""
        self.functions: list[dict[str, Any]] = []
        self.origins: dict[str, Origin] = {}
        self._ignore = ignore
        given = list(self._flat(tools))
        can_search = any(origin.kind == SEARCH for origin, _ in given)
        for origin, tool in given:
            if not (can_search and tool.get("defer_loading")):
                self._offer(origin, tool)
        for more in loaded:
            for origin, tool in self._flat(more):
                if function_name(origin.name, origin.namespace) not in self.origins:
                    self._offer(origin, tool)

    def choice(self, choice: object) -> object:
        """Return a `tool_choice` in the form of chat completions."""
        match choice:
            case {"type": "allowed_tools", "tools": tools, **rest}:
                names = (function_name(origin.name, origin.namespace) for origin, _ in self._flat(tools))
                allowed = [{"type": "function", "function": {"name": name}} for name in names if name in self.origins]
                return {"type": "allowed_tools", "allowed_tools": {"mode": rest.get("mode", "auto"), "tools": allowed}}
            case {"name": str(name), **rest}:
                return {"function": {"name": function_name(name, rest.get("namespace"))}}
            case {"type": str(kind)}:
                return {"function": {"name": kind}}
        return choice

    def _flat(self, tools: object, namespace: str | None = None) -> Iterator[tuple[Origin, dict[str, Any]]]:
        for tool in checks.listed("tools", tools, MAX_TOOLS):
            match {"type": "function", **tool} if isinstance(tool, dict) else None:
                case {"type": "namespace", "name": str(name), "tools": members} if namespace is None:
                    for index, (origin, member) in enumerate(self._flat(members, name)):
                        # What it says of all its tools is said once.
                        yield origin, member if index else _described(member, tool.get("description"), None)
                case {"type": "function", "function": {"name": str(name)} as function}:
                    yield Origin("function", name, namespace), dict(function)
                case {"type": "function" | "custom" as kind, "name": str(name)}:
                    yield Origin(kind, name, namespace), tool
                case {"type": "tool_search", "execution": "client"}:
                    yield Origin(SEARCH, SEARCH), tool
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    self._ignore(f"tools.{kind}")
                case _:
                    raise RequestError("Each of tools needs a type and a name, and a namespace its tools.", "tools")

    def _offer(self, origin: Origin, tool: dict[str, Any]) -> None:
        if origin.kind == "custom":
            match tool.get("format"):
                case {"syntax": str(syntax), "definition": str(grammar)}:
                    tool = _described(tool, None, f"The input must match this {syntax} grammar:\n{grammar}")
            tool = tool | {"parameters": _ONE_STRING}
        name = function_name(origin.name, origin.namespace)
        self.functions.append({key: value for key, value in tool.items() if key in _FUNCTION_KEYS} | {"name": name})
        self.origins[name] = origin


def function_name(name: str, namespace: object) -> str:
    return f"{namespace.rstrip('_')}__{name}" if isinstance(namespace, str) and namespace else name


def custom_input(arguments: str) -> str:
    """Return a custom tool's input, from the whole arguments of its function. A model may misname the only one."""
    values = json.loads(arguments)
    text = values.get("input", next(iter(values.values())) if len(values) == 1 else None)
    return text if isinstance(text, str) else arguments


class InputStream:
    """Reads a custom tool's input out of its function's arguments while they are written."""

    def __init__(self) -> None:
        self._start: int | None = None
        self._length = 0

    def more(self, arguments: str, *, is_whole: bool) -> str:
        """Return what the arguments so far add to the input."""
        if is_whole:
            return custom_input(arguments)[self._length :]
        if self._start is None:
            if (opener := _INPUT_OPENER.match(arguments)) is None:
                return ""
            self._start = opener.end()
        found = _WHOLE_CHARACTERS.match(arguments, self._start)
        try:
            text: str = json.loads(f'"{found[0] if found else ""}"', strict=False)
        except ValueError:  # the call will turn out to be broken
            return ""
        self._start, self._length = found.end() if found else self._start, self._length + len(text)
        return text


def _described(tool: dict[str, Any], before: object, after: object) -> dict[str, Any]:
    parts = (before, tool.get("description"), after)
    return tool | {"description": "\n\n".join(part for part in parts if part and isinstance(part, str))}
