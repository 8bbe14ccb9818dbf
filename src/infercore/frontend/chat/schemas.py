"""What a function's JSON schema says of its arguments' types, for formats that write strings without quotes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from infercore.frontend.chat.values import load

Schema: TypeAlias = Mapping[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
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
            case {"type": [_, *_] as kinds} as each:
                pending += [{**each, "type": kind} for kind in kinds]
            case {"type": str()} as each:
                found.append(each)
            case {"anyOf": [_, *_] as listed} | {"oneOf": [_, *_] as listed} | {"allOf": [_] as listed}:
                pending += listed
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


def argument_types(parameters: Schema, key: str) -> set[str]:
    named = parameters.get("properties")
    return types_of(named.get(key) if isinstance(named, dict) else None, parameters)


def typed(text: str, types: set[str]) -> Any:
    """Return what unquoted text stands for. It stays a string unless it is a value of one of the other `types`."""
    with suppress(ValueError):
        is_integer = types and "string" not in types and text.strip().isdigit()  # it may begin with zeros
        value = int(text) if is_integer else load(text)
        if type(value) is float and value.is_integer() and "integer" in types:
            value = int(value)
        kind = _type_of(value)
        if kind != "string" and (not types or kind in types or (kind == "integer" and "number" in types)):
            return value
        if kind == "null" and "string" not in types:
            return None
    return text


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")
