"""Checks of the controls that are nested like JSON. Each returns a copy in one form, or raises a RequestError."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infercore.contract import checks
from infercore.contract.errors import RequestError

MAX_TOOLS = 1024  # an agent offers those of every MCP server that it has
_MAX_DOCUMENTS = 256
_SCHEMA_BYTES, _TOOLS_BYTES, _VALUES_BYTES = 2**17, 2**21, 2**16
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_SET_BY_THE_REQUEST = ("messages", "tools", "documents")


def response_format(name: str, value: object) -> dict[str, Any] | None:
    if isinstance(value, type) and (write_schema := getattr(value, "model_json_schema", None)):  # a pydantic class
        value = {"type": "json_schema", "json_schema": {"schema": closed(name, write_schema())}}
    match _copy(name, value, _SCHEMA_BYTES):
        case {"type": "text"}:
            return None
        case {"type": "json_object", **rest} if not rest:
            return {"type": "json_object"}
        case {"type": "json_schema", "json_schema": {"schema": dict()} as inner}:
            return {"type": "json_schema", "json_schema": inner}
    raise RequestError(
        f'{name} must be {{"type": "json_object"}} or {{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}.',
        name,
    )


def closed(name: str, schema: object) -> Any:
    """Return a schema whose objects have only the properties that they name, unless they say otherwise."""

    def close(part: dict[str, Any]) -> dict[str, Any]:
        names_properties = part.get("type") == "object" and part.get("properties")
        return {"additionalProperties": False} | part if names_properties else part

    text = json.dumps(_copy(name, schema, _SCHEMA_BYTES))
    return json.loads(text, object_hook=None if '"allOf"' in text else close)  # its parts would exclude each other


def tools(name: str, value: object) -> tuple[dict[str, Any], ...]:
    """A function given bare is wrapped as OpenAI's are."""
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(_copy(name, list(checks.listed(name, value, MAX_TOOLS)), _TOOLS_BYTES)):
        if not isinstance(tool, dict) or tool.get("type", "function") != "function":
            raise RequestError(f"{name}[{index}] must be of type function. infercore runs no tools itself.", name)
        function = tool.get("function", {key: item for key, item in tool.items() if key != "type"})
        called = function.get("name") if isinstance(function, dict) else None
        if not isinstance(called, str) or not _TOOL_NAME.fullmatch(called) or called in functions:
            raise RequestError(f"{name}[{index}] needs a name of its own: up to 128 letters, digits or _.:-", name)
        functions[called] = function = {key: item for key, item in function.items() if item is not None}
        if not isinstance(parameters := function.get("parameters", {}), dict) or parameters.get("type") not in (
            "object",
            None,
        ):
            raise RequestError(f"The parameters of {name}[{index}] must be the JSON schema of an object.", name)
    return tuple({"type": "function", "function": function} for function in functions.values())


def tool_choice(value: object, offered: Sequence[Mapping[str, Any]]) -> str | dict[str, Any]:
    match value:
        case "auto" | "none":
            return str(value)
        case "required" if offered:
            return "required"
        case {"function": {"name": name}} if any(name == tool["function"]["name"] for tool in offered):
            return {"type": "function", "function": {"name": name}}
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
            named = [tool_choice(each, offered) for each in checks.listed("tool_choice", listed, MAX_TOOLS)]
            if all(isinstance(each, dict) and "function" in each for each in named) and (named or mode == "auto"):
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": named}}
        case "required" | {"function": {"name": _}}:
            raise RequestError("tool_choice asks for a tool that is not among tools.", "tool_choice")
    raise RequestError(
        'tool_choice must be auto, none, required, like {"type": "function", "function": {"name": "..."}}, '
        'or like {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [...]}}.',
        "tool_choice",
    )


def documents(name: str, value: object) -> tuple[str | tuple[int, ...] | dict[str, str], ...]:
    def document(item: object) -> str | tuple[int, ...] | dict[str, str]:
        if isinstance(item, Mapping):
            if "text" not in item or not set(item) <= {"text", "title"}:
                raise RequestError(f"An object in {name} has a text, and may have a title.", name)
            return {key: checks.text(name, part) for key, part in item.items() if part is not None or key == "text"}
        return checks.token_ids(name, item) if isinstance(item, list | tuple) else checks.text(name, item)

    return tuple(map(document, checks.listed(name, value, _MAX_DOCUMENTS)))


def named_values(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise RequestError(f"{name} must be an object, not {value!r:.40}.", name)
    return _copy(name, dict(value), _VALUES_BYTES) if value else {}


def template_variables(name: str, value: object) -> dict[str, Any]:
    variables = named_values(name, value)
    if taken := [key for key in _SET_BY_THE_REQUEST if key in variables]:
        raise RequestError(f"{name} cannot set {taken[0]}. Give that in the request itself.", name)
    return variables


def _copy(name: str, value: object, most_bytes: int) -> Any:
    try:
        data = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} must hold only what JSON can: {error}.", name) from None
    if len(data) > most_bytes:
        raise RequestError(f"{name} has {len(data)} bytes of JSON, and the limit is {most_bytes}.", name)
    return json.loads(data)
