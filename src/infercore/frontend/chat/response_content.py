"""The content parsers and transforms of a `response_template`, as `transformers` defines them."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from infercore.frontend.chat.cursor import compiled_pair
from infercore.frontend.chat.values import load

TIMEOUT_S = 1.0  # for one search, since the patterns are a checkpoint's
KINDS = ("text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list")

_Options = Mapping[str, Any]


def parse_content(text: str, kind: str, options: _Options) -> Any:
    plain = _stripped(text, options)
    match kind:
        case "int" | "float":
            return int(plain) if kind == "int" else float(plain)
        case "bool":
            return plain.lower() in ("true", "1")
        case "json":
            return _json(text, options)
        case "xml-inline":
            return _tags(text, options)
        case "kv-lines":
            lines = (line.partition(options.get("kv_sep", ":")) for line in text.split(options.get("line_sep", "\n")))
            pairs = ((_stripped(key, options), _stripped(value, options)) for key, found, value in lines if found)
            return {key: _value(value, options.get("value_parser")) for key, value in pairs}
        case "python-call-list":
            return _python_calls(plain)
    return plain


def transformed(layout: Any, scope: Mapping[str, Any]) -> Any:
    """Return `layout` with a value of `scope` in place of each string like `{content}` or `{content.name}`."""
    if isinstance(layout, dict):
        return {key: transformed(item, scope) for key, item in layout.items()}
    if isinstance(layout, list):
        return [transformed(item, scope) for item in layout]
    if not (isinstance(layout, str) and re.fullmatch(r"\{[\w.]+\}", layout)):
        return layout
    value: Any = scope
    for key in layout[1:-1].split("."):
        value = value[key]
    return value


def _stripped(text: str, options: _Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _value(text: str, parser: _Options | None) -> Any:
    return text if parser is None else parse_content(text, parser.get("name", "text"), parser.get("args", {}))


def _json(text: str, options: _Options) -> Any:
    try:
        return load(text, dict(options.get("string_delims", ())))
    except ValueError:
        if not options.get("allow_non_json"):
            raise
        return _stripped(text, options)


def _tags(text: str, options: _Options) -> dict[str, Any]:
    values: dict[str, list[Any]] = {}
    by_group, (pattern, _) = options.get("value_parser_by"), compiled_pair(options["tag_pattern"])
    for found in pattern.finditer(text, timeout=TIMEOUT_S):
        parser = by_group["parsers"].get(found[by_group["group"]]) if by_group else None
        value = _value(found.groupdict().get("value") or "", parser or options.get("value_parser"))
        values.setdefault(found["key"], []).append(value)
    merges = options.get("merge_duplicates")
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _python_calls(text: str) -> list[dict[str, Any]]:
    """Only the syntax is Python's. Nothing is evaluated."""
    if not isinstance(listed := ast.parse(text, mode="eval").body, ast.List):
        raise ValueError("Calls come in a list.")
    calls = []
    for call in listed.elts:
        if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
            raise ValueError("A call has only named arguments.")
        arguments = {each.arg: load(ast.get_source_segment(text, each.value) or "") for each in call.keywords}
        calls.append({"name": ast.get_source_segment(text, call.func), "arguments": arguments})
    return calls
