"""The grammar of tool calls in a `ToolFormat`, with arguments that fit their schemas.

llguidance holds an object's properties to their schema's order, so an optional one that a model writes late would be
lost. Objects are therefore written out here, as rules that keep a bit for each property that has come.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infercore.contract import RequestError
from infercore.frontend.chat.schemas import Schema, branches, listed_values
from infercore.frontend.chat.values import escaped
from infercore.frontend.constraints.lark import WHITE_SPACE, Rules, Speller, has_look_arounds, json_rule, literal
from infercore.plugins import ToolFormat

_MAX_DEPTH = 6
_NOTES = {"description", "title", "default", "examples", "$schema", "$id", "$comment", "deprecated"}
_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", *_NOTES}
_ARRAY = {"type", "items", "minItems", "maxItems", *_NOTES}
_COMBINED = {"allOf", "anyOf", "oneOf", "$ref"}
_KEY = r"""/[^\x00-\x20"'\\<>:,{}\[\]][^\x00-\x1f"'\\<>:,{}\[\]]{0,127}/"""  # one that the schema does not name
_SCALAR = r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?|true|false|null/"


def call_rules(functions: Sequence[Mapping[str, Any]], layout: ToolFormat, spell: Speller, parallel: bool) -> list[str]:
    """Return the rules for what follows the opener. The first is `calls`."""
    rules, (before_name, before_arguments, tail) = Rules(), layout.call_parts
    syntax = _TaggedArguments if layout.argument else _QuotedArguments if layout.quote else _JsonArguments
    calls = []
    for function in functions:
        schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
        if _properties(schema) is not None and not schema.keys() & _COMBINED:
            schema.setdefault("additionalProperties", False)  # a function takes only the arguments that it names
        try:
            arguments = syntax(rules, layout, spell, schema, lenient=not function.get("strict")).arguments()
        except RecursionError:
            raise RequestError(f"The schema of {function['name']} is nested too deeply.", "tools") from None
        head = before_name + function["name"] + before_arguments.replace("NAME", function["name"])
        calls.append(f"{spell(head)} {arguments} {spell(tail)}")
    further = f"({spell(layout.between)} call)*" if parallel else ""
    top = [f"calls: {spell(layout.before)} call {further} {spell(layout.after)}", f"call: {' | '.join(calls)}"]
    return [*top, f"SPACE: /{WHITE_SPACE}/", *rules.written]


class _JsonArguments:
    """Writes the rules for one function's arguments. What is not a plain object, or a list of them, is llguidance's."""

    def __init__(self, rules: Rules, layout: ToolFormat, spell: Speller, root: Schema, *, lenient: bool) -> None:
        self._rules, self._layout, self._spell, self._root, self._lenient = rules, layout, spell, root, lenient
        self._done: dict[tuple[int, int], tuple[object, str]] = {}  # references can multiply a schema at each depth

    def arguments(self) -> str:
        return self._value(self._root, 0)

    def _value(self, schema: Any, depth: int) -> str:
        if (key := (id(schema), depth)) not in self._done:
            self._done[key] = schema, self._new_value(schema, depth)
        return self._done[key][1]

    def _new_value(self, schema: Any, depth: int) -> str:
        return self._structure(schema, depth) or self._json(schema)

    def _member(self, key: str, schema: Any, depth: int) -> str:
        return rf'"\"" {key} "\":" SPACE? {self._value(schema, depth)}'

    def _named_key(self, key: str) -> str:
        return literal(key if self._layout.argument or self._layout.quote else escaped(key))

    def _structure(self, schema: Any, depth: int) -> str | None:
        """Return None if the order of no properties is at stake, or if it has more to enforce than is done here."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return None
        if schema.keys() - _NOTES in ({"$ref"}, {"anyOf"}) or isinstance(schema.get("type"), list):
            if len(kinds := branches(schema, self._root)) > 2:
                return None
            choices = ['"null"' if each.get("type") == "null" else self._structure(each, depth + 1) for each in kinds]
            return self._rules.either(*map(str, choices)) if all(choices) else None
        if schema.get("type") == "array" and (self._lenient or schema.keys() <= _ARRAY):
            return (item := self._structure(schema.get("items"), depth + 1)) and self._array(schema, item, "SPACE?")
        is_plain = schema.keys() <= _OBJECT or (self._lenient and not schema.keys() & _COMBINED)
        if not (schema.get("type") == "object" and _properties(schema) and is_plain):
            return None
        members = self._members(schema, depth + 1, '"," SPACE?')
        return self._rules.either(f'"{{" SPACE? {members} SPACE? "}}"')

    def _json(self, schema: Any) -> str:
        own = {key: item for key, item in schema.items() if key not in _NOTES} if isinstance(schema, dict) else {}
        if schema is not self._root and '"$ref"' in json.dumps(own):
            own = _relocated({"allOf": [own], "$defs": {"whole": self._root}})
        return self._rules.either(json_rule(own, lenient=self._lenient))

    def _members(self, schema: Schema, depth: int, separator: str) -> str:
        named, rules = _properties(schema) or {}, self._rules
        members = {key: rules.either(self._member(self._named_key(key), each, depth)) for key, each in named.items()}
        required = [members.pop(key) for key in named if key in schema.get("required", [])]
        other = None
        if (others := schema.get("additionalProperties", not (self._lenient and named))) is not False:
            key = rules.terminal(f"{_KEY} & ~({' | '.join(map(literal, named))})" if named else _KEY)
            other = rules.either(self._member(key, others, depth))
        return rules.any_order(required, list(members.values()), other, separator)

    def _array(self, schema: Schema, item: str, space: str) -> str:
        least, most = (count if type(count := schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        repeats = f"{{{max((least or 0) - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {space} {item}){repeats}'
        items = "" if most == 0 else f"({item} {more} {space}){'' if least else '?'}"
        return self._rules.either(f'"[" {space} {items} "]"')

    def _raw_string(self, schema: Schema, closer: str) -> str:
        """Return a rule for a string that has no escapes, and what closes it."""
        least, most, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern")
        terms = [f"/(?s:.{{{least},{most}}})/"] if (least or most != "") and f"{least}{most}".isdigit() else []
        if isinstance(pattern, str) and not (self._lenient and has_look_arounds(pattern)):
            from llguidance import regex_to_lark

            body = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
            start, end = ("" if has else "(?s:.*)" for has in (pattern.startswith("^"), not pattern.endswith(body)))
            terms.append(f"/{start}(?:{regex_to_lark(body)}){end}/")
        if not terms:
            return self._rules.named(self._spell.up_to(Rules.SELF, closer.lstrip()))
        return self._rules.named(self._spell.up_to(Rules.SELF, closer, self._rules.terminal(" & ".join(terms))))


class _TaggedArguments(_JsonArguments):
    """A string is written as it is, and any other value as JSON."""

    def __init__(self, rules: Rules, layout: ToolFormat, spell: Speller, root: Schema, *, lenient: bool) -> None:
        super().__init__(rules, layout, spell, root, lenient=lenient)
        self._values = _JsonArguments(rules, layout, spell, root, lenient=lenient)

    def arguments(self) -> str:
        shapes = [self._root] if _properties(self._root) is not None else branches(self._root, self._root)
        return self._rules.either(*(self._members(shape, 1, "") for shape in shapes))

    def _member(self, key: str, schema: Any, depth: int) -> str:
        before_key, before_value, after = self._layout.argument_parts
        closer, spell, kinds = after.rstrip(), self._spell, branches(schema, self._root)
        choices = [self._text(each, closer) for each in kinds]
        if all(choices):
            value = self._rules.either(*map(str, choices))
        elif any(each.get("type", "string") == "string" for each in kinds):  # a JSON value is such text too
            value = self._raw_string({}, closer)
        else:
            value = f"{self._values._value(schema, depth)} {spell(closer)}"
        return f"{spell(before_key)} {key} {spell(before_value)} {value} {spell(after[len(closer) :])}"

    def _text(self, schema: Schema, closer: str) -> str | None:
        """Return a rule for a string or a listed value, and what closes it."""
        if values := listed_values(schema) or [None] * (schema.get("type") == "null"):
            texts = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values)
            return self._rules.either(*(self._spell(text + closer) for text in texts))
        return self._raw_string(schema, closer) if schema.get("type") == "string" else None


class _QuotedArguments(_JsonArguments):
    """Like JSON, but keys are bare and strings have a quote of their own."""

    def _new_value(self, schema: Any, depth: int) -> str:
        kinds = branches(schema, self._root) if depth <= _MAX_DEPTH else [{}]
        return self._rules.either(*(self._branch(each, depth + 1) for each in kinds))

    def _member(self, key: str, schema: Any, depth: int) -> str:
        return f'{key} ":" {self._value(schema, depth)}'

    def _branch(self, schema: Schema, depth: int) -> str:
        quote, spell = self._layout.quote, self._spell
        if values := listed_values(schema):
            return " | ".join(
                spell(quote + each + quote if isinstance(each, str) else json.dumps(each)) for each in values
            )
        match schema.get("type"):
            case "string":
                return f"{spell(quote)} {self._raw_string(schema, quote)}"
            case "array":
                return self._array(schema, self._value(schema.get("items"), depth), "")
            case "object":
                members = self._members(schema, depth, '","')
                return f'"{{" {members} "}}"'
            case str():
                return self._json(schema)
        string, own = self._branch({"type": "string"}, depth), Rules.SELF
        nested = f'"[" ({own} ("," {own})*)? "]" | "{{" ({_KEY} ":" {own} ("," {_KEY} ":" {own})*)? "}}"'
        return self._rules.either(string, _SCALAR, nested)


def _properties(schema: Schema) -> dict[str, Any] | None:
    """Return None unless it names its properties, the required ones among them."""
    named, required = schema.get("properties"), schema.get("required", [])
    is_named = isinstance(named, dict) and isinstance(required, list) and all(str(key) in named for key in required)
    return named if is_named else None


def _relocated(value: Any) -> Any:
    """Point references at `$defs.whole`, where the function's whole schema goes along with a part of it."""
    if isinstance(value, list):
        return [*map(_relocated, value)]
    if not isinstance(value, dict):
        return value
    moved = {key: _relocated(item) for key, item in value.items() if key not in ("$id", "$schema")}
    if isinstance(target := value.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = f"#/$defs/whole{target[1:]}"
    return moved
