"""What a function's JSON schema says of its arguments' types, for formats that write strings without quotes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from infercore.frontend.chat.values import load

Schema: TypeAlias = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_DECIMAL = re.compile(r"-?[0-9]{1,100}(\.0+)?")
_MOST_BRANCHES = 256  # a schema may refer to itself


def referred(reference: object, root: Schema) -> Schema:
    """Return the part of `root` that a `$ref` names, or the schema of any value."""
    schema: Any = root if str(reference).startswith("#") else None
    for step in str(reference).split("/")[1:]:
        schema = schema.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def branches(schema: object, root: Schema) -> list[Schema]:
    """Return its alternatives, each with one `type` or none. Together they may allow more than it does."""
    found: list[Schema] = []
    pending: list[Any] = [schema]
    for _ in range(_MOST_BRANCHES):
        match pending.pop(0):
            case {"$ref": reference}:
                pending.append(referred(reference, root))
            case {"nullable": True} as each:
                pending += [{**each, "nullable": False}, {"type": "null"}]
            case {"type": [_, *_] as kinds} as each:
                pending += [{**each, "type": kind} for kind in kinds]
            case {"type": str(), "properties": _} as each:
                found.append(each)
            case ({"anyOf": [_, *_] as listed} | {"oneOf": [_, *_] as listed} | {"allOf": [_] as listed}) as each:
                shared = {"type": each["type"]} if "type" in each else {}
                pending += [shared | one if shared and isinstance(one, dict) else one for one in listed]
            case each:
                found.append(each if isinstance(each, dict) else {})
        if not pending:
            return found
    return [{}]


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the only values that it allows, if it lists them."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) and values else None


def types_of(schema: object, root: Schema) -> set[str]:
    """An empty set is any type."""
    types: set[str] = set()
    for each in branches(schema, root):
        if isinstance(kind := each.get("type"), str):
            types.add(kind)
        elif values := listed_values(each):
            types.update(map(_type_of, values))
        else:
            return set()
    return types


def named_arguments(parameters: Schema) -> dict[str, Any]:
    """Return the schema of each argument that any of its alternatives names."""
    named = (each.get("properties") for each in (*branches(parameters, parameters), parameters))
    return {key: schema for each in named if isinstance(each, dict) for key, schema in each.items()}


def argument_types(parameters: Schema, key: str) -> set[str]:
    return types_of(named_arguments(parameters).get(key, parameters.get("additionalProperties")), parameters)


def typed(text: str, types: set[str]) -> Any:
    """Return what unquoted text stands for. It stays a string unless it is a value of one of the other `types`."""
    if types and "string" not in types:
        if (word := text.strip().strip("\"'").lower()) in _WORDS:
            return _WORDS[word] if word in ("null", "none") or "boolean" in types else text
        if types & {"integer", "number"} and _DECIMAL.fullmatch(word):  # it may be quoted, or begin with zeros
            return int(word.partition(".")[0]) if "." not in word or "number" not in types else float(word)
    with suppress(ValueError):
        kind = _type_of(value := load(text))
        if kind != "string" and (not types or kind in types or (kind == "integer" and "number" in types)):
            return value
    return text


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")
