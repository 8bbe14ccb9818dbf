"""The OpenAPI document, made from what parses the requests."""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any, get_type_hints

from pydantic import TypeAdapter
from pydantic.json_schema import models_json_schema

import infercore
from infercore.contract import SamplingParams
from infercore.contract.params import RANGES
from infercore.server.errors import is_anthropic
from infercore.server.routes import Operation

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
_ERROR = {"error": {"message": str, "type": str, "param": (str, None), "code": (str, None)}}
_ANTHROPIC_ERROR = {"type": "error", "error": {"type": str, "message": str}}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(operations: Sequence[Operation], *, has_key: bool) -> dict[str, Any]:
    bodies = list(dict.fromkeys(operation.body for operation in operations if operation.body))
    _, made = models_json_schema([(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}")
    schemas, controls = made["$defs"], _controls()
    for body in bodies:
        schema = schemas[body.__name__]
        schema["properties"] |= {name: controls[name] for name in body.controls()}
        schema["properties"] |= {name: {"description": "It has no effect."} for name in body.without_effect}
        schema["properties"] = {name: {"enum": values} for name, values in body.neutral.items()} | schema["properties"]
        schema["additionalProperties"] = False
    return {
        "openapi": "3.1.0",
        "info": {"title": "infercore", "version": infercore.__version__},
        "paths": {each.path.replace(":path", ""): {each.method.lower(): _described(each)} for each in operations},
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
        "security": [{name: []} for name in _KEYS] if has_key else [],
    }


def _described(operation: Operation) -> dict[str, Any]:
    def content(schema: dict[str, Any]) -> dict[str, Any]:
        return {"application/json": {"schema": schema}}

    error = content(_schema(_ANTHROPIC_ERROR if is_anthropic(operation.path) else _ERROR))
    events: dict[str, Any] = {"text/event-stream": {}} if operation.streams else {}
    reply = {"text/plain": {}} if operation.reply is str else content(_schema(operation.reply))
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
        reference = {"$ref": f"#/components/schemas/{operation.body.__name__}"}
        described["requestBody"] = {"required": True, "content": content(reference)}
    return described | ({"security": []} if operation.path == "/health" else {})


def _controls() -> dict[str, dict[str, Any]]:
    meanings = dict(re.findall(r"^    (\w+): (.+)$", inspect.getdoc(SamplingParams) or "", re.MULTILINE))
    schemas = {}
    for name, kind in get_type_hints(SamplingParams).items():
        schemas[name] = TypeAdapter(kind).json_schema() | {"description": meanings.get(name, "")}
        if name in RANGES:
            _, low, high = RANGES[name]
            schemas[name] |= {"minimum": low} | ({} if high == math.inf else {"maximum": high})
    return schemas


def _schema(sketch: Any) -> dict[str, Any]:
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
