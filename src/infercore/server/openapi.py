"""The OpenAPI document, made from what parses the requests."""

import inspect
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, get_type_hints

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import JsonSchemaMode, models_json_schema

import infercore
from infercore.contract import SamplingParams
from infercore.contract.params import RANGES
from infercore.server.routes import Operation

_References: TypeAlias = Mapping[tuple[Any, JsonSchemaMode], dict[str, Any]]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(operations: Sequence[Operation], *, has_key: bool, is_strict: bool) -> dict[str, Any]:
    bodies = list(dict.fromkeys(operation.body for operation in operations if operation.body))
    replies = (kind for each in operations for kind in (each.reply, each.errors.schema))
    models: list[tuple[type[BaseModel], JsonSchemaMode]] = [(body, "validation") for body in bodies]
    models += [(kind, "serialization") for kind in replies if isinstance(kind, type) and issubclass(kind, BaseModel)]
    references, made = models_json_schema(models, ref_template="#/components/schemas/{model}")
    schemas, controls = made["$defs"], _controls()
    for body in bodies:
        schema = schemas[references[body, "validation"]["$ref"].rpartition("/")[2]]  # two dialects' may share a name
        schema["properties"] |= {name: controls[name] for name in body.controls()}
        schema["properties"] |= {name: {"description": "It has no effect."} for name in body.without_effect}
        schema["properties"] |= {name: {"description": f"It sets {own}."} for name, own in body.aliases().items()}
        neutral = {name: {"enum": values or [None]} for name, values in body.neutral.items()}
        schema["properties"] = neutral | schema["properties"]
        schema["additionalProperties"] = not is_strict
    paths: dict[str, dict[str, Any]] = {}
    for each in operations:
        paths.setdefault(re.sub(r":\w+}", "}", each.path), {})[each.method.lower()] = _described(each, references)
    return {
        "openapi": "3.1.0",
        "info": {"title": "infercore", "version": infercore.__version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
        "security": [{name: []} for name in _KEYS] if has_key else [],
    }


def _described(operation: Operation, references: _References) -> dict[str, Any]:
    def content(kind: object, mode: JsonSchemaMode = "serialization") -> dict[str, Any]:
        is_model = isinstance(kind, type) and issubclass(kind, BaseModel)
        return {"application/json": {"schema": references[kind, mode] if is_model else _schema(kind)}}

    error = content(operation.errors.schema)
    events: dict[str, Any] = {operation.stream_type: {}} if operation.streams else {}
    reply = {"text/plain": {}} if operation.reply is str else content(operation.reply)
    described: dict[str, Any] = {
        "summary": operation.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
            for name in re.findall(r"{(\w+)", operation.path)
        ],
        "responses": {
            "200": {"description": operation.summary, "content": reply | events},
            "4XX": {"description": "The request is refused.", "content": error},
            "5XX": {"description": "The model is not ready, or its engine failed.", "content": error},
        },
    }
    if operation.body is not None:
        described["requestBody"] = {"required": True, "content": content(operation.body, "validation")}
    return described | ({"security": []} if operation.path == "/health" else {})


def _controls() -> dict[str, dict[str, Any]]:
    meanings = dict(re.findall(r"^    (\w+): (.+)$", inspect.getdoc(SamplingParams) or "", re.MULTILINE))
    schemas = {}
    kinds = get_type_hints(SamplingParams)
    kinds["response_format"] = Mapping[str, Any] | None  # JSON has no classes
    for name, kind in kinds.items():
        schemas[name] = TypeAdapter(kind).json_schema() | {"description": meanings.get(name, "")}
        if name in RANGES:
            _, low, high = RANGES[name]
            schemas[name] |= {"minimum": low} | ({} if high == math.inf else {"maximum": high})
    return schemas


def _schema(sketch: Any) -> dict[str, Any]:
    """Expand the short form in which the built-in routes describe JSON.

    It is a type, a constant, a list of one sketch, a dict of them, or a tuple of alternatives. A key that ends in `?`
    may be missing.
    """
    match sketch:
        case type():
            return {"type": _TYPES[sketch]}
        case tuple():
            return {"anyOf": list(map(_schema, sketch))}
        case list():
            return {"type": "array", "items": _schema(sketch[0])}
        case dict():
            properties = {name.rstrip("?"): _schema(value) for name, value in sketch.items()}
            return {
                "type": "object",
                "properties": properties,
                "required": [name for name in sketch if name[-1] != "?"],
            }
    return {"const": sketch}
