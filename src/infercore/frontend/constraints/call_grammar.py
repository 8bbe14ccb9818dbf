"""The grammar of tool calls in a `ToolFormat`, with arguments that fit their schemas.

llguidance holds an object's properties to their schema's order, so an optional one that a model writes late would be
lost. Objects are therefore written out here, as rules that keep a bit for each property that has come.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from infercore.contract import RequestError
from infercore.frontend.chat.schemas import Schema, branches, listed_values
from infercore.frontend.constraints.lark import WHITE_SPACE, Speller, has_look_arounds, json_rule, literal
from infercore.plugins import ToolFormat

_MOST_BITS, _MAX_DEPTH = 63, 6
_NOTES = {"description", "title", "default", "examples", "$schema", "$id", "$comment", "deprecated"}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}
_ARRAY = {"type", "items", "minItems", "maxItems", *_NOTES}


def call_rules(functions: Sequence[Mapping[str, Any]], layout: ToolFormat, spell: Speller, parallel: bool) -> list[str]:
    """Return the rules for what follows the opener. The first is `calls`."""
    rules, (before_name, before_arguments, tail) = _Rules(), layout.call_parts
    syntax = _TaggedArguments if layout.argument else _QuotedArguments if layout.quote else _JsonArguments
    calls = []
    for function in functions:
        schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
        try:
            arguments = syntax(rules, layout, spell, schema, lenient=not function.get("strict")).arguments()
        except RecursionError:
            raise RequestError(f"The schema of {function['name']} is nested too deeply.", "tools") from None
        head = before_name + function["name"] + before_arguments.replace("NAME", function["name"])
        calls.append(f"{spell(head)} {arguments} {spell(tail)}")
    further = f"({spell(layout.between)} call)*" if parallel else ""
    top = [f"calls: {spell(layout.before)} call {further} {spell(layout.after)}", f"call: {' | '.join(calls)}"]
    return [*top, f"SPACE: /{WHITE_SPACE}/", *rules.written]


class _Rules:
    """Rules that are alike are written once, since most arguments are plain strings or numbers."""

    def __init__(self) -> None:
        self.written: list[str] = []
        self._names: dict[str, str] = {}

    def named(self, rule: str) -> str:
        """Return the name for a rule in which `\0` stands for its own name."""
        if rule not in self._names:
            self._names[rule] = f"r{len(self._names)}"
            self.written.append(rule.replace("\0", self._names[rule]))
        return self._names[rule]

    def either(self, *choices: str) -> str:
        return self.named(f"\0: {' | '.join(choices)}")


class _JsonArguments:
    """Writes the rules for one function's arguments. What is not a plain object, or a list of them, is llguidance's."""

    def __init__(self, rules: _Rules, layout: ToolFormat, spell: Speller, root: Schema, *, lenient: bool) -> None:
        self._rules, self._layout, self._spell, self._root, self._lenient = rules, layout, spell, root, lenient

    def arguments(self) -> str:
        root = self._root
        if _properties(root) is not None and not root.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            root = {"additionalProperties": False, **root}  # a function takes only the arguments that it names
        return self._value(root, 0)

    def _value(self, schema: Any, depth: int) -> str:
        return self._structure(schema, depth) or self._json(schema)

    def _structure(self, schema: Any, depth: int) -> str | None:
        """Return None if the order of no properties is at stake, or if it has more to enforce than is done here."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return None
        if schema.keys() - _NOTES in ({"$ref"}, {"anyOf"}) or isinstance(schema.get("type"), list):
            kinds = branches(schema, self._root)
            choices = ['"null"' if each.get("type") == "null" else self._structure(each, depth + 1) for each in kinds]
            return self._rules.either(*map(str, choices)) if all(choices) and len(kinds) <= 2 else None
        if schema.get("type") == "array" and (self._lenient or schema.keys() <= _ARRAY):
            return (item := self._structure(schema.get("items"), depth + 1)) and self._array(schema, item, "SPACE?")
        named = _properties(schema) if schema.get("type") == "object" else None
        is_closed = schema.get("additionalProperties", not self._lenient) is False
        is_plain = schema.keys() <= _OBJECT or (self._lenient and not schema.keys() & {"allOf", "anyOf", "oneOf"})
        if not (named and is_closed and is_plain):
            return None
        keys = {key: literal(json.dumps(key, ensure_ascii=False) + ":") for key in named}
        members = self._members(
            schema, lambda key: f"{keys[key]} SPACE? {self._value(named[key], depth + 1)}", '"," SPACE?'
        )
        return self._rules.either(f'"{{" SPACE? {members} SPACE? "}}"')

    def _json(self, schema: Any) -> str:
        own = {key: item for key, item in schema.items() if key not in _NOTES} if isinstance(schema, dict) else {}
        if (text := json.dumps(own)).count('"$ref"') and own != {
            k: v for k, v in self._root.items() if k not in _NOTES
        }:
            # Its references are to the function's whole schema, which goes along.
            whole = json.dumps({"allOf": [json.loads(text)], "$defs": {"whole": self._root}})
            own = json.loads(re.sub(r'(?<!\\)"\$ref": "#', '"$ref": "#/$defs/whole', whole))
        return self._rules.either(json_rule(own, lenient=self._lenient))

    def _members(self, schema: Schema, member: Callable[[str], str], separator: str) -> str:
        """Return a rule for its properties in any order, each at most once, and the required ones for certain."""
        named, required = _properties(schema) or {}, schema.get("required", [])
        needed = [self._rules.either(member(key)) for key in named if key in required]
        rules = [*needed, *(self._rules.either(member(key)) for key in named if key not in required)]
        if len(needed) > _MOST_BITS:  # they keep the schema's order, as one
            rules[: len(needed)] = needed = [self._rules.either(f" {separator} ".join(needed))]
        firsts, others = [] if needed else ['""'], [f'"" %if is_ones([0:{len(needed)}])' if needed else '""']
        for bit, rule in enumerate(rules):
            has_bit = bit < _MOST_BITS  # the rest are optional, and may repeat
            firsts.append(f"{rule} \0_more::{hex(has_bit << bit)}")
            step = f"set_bit({bit}) %if bit_clear({bit})" if has_bit else "_"
            others.append(f"{separator} {rule} \0_more::{step}")
        return self._rules.named(f"\0: {' | '.join(firsts)}\n\0_more::_: {' | '.join(others)}") if rules else '""'

    def _array(self, schema: Schema, item: str, space: str) -> str:
        least, most = (count if type(count := schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        repeats = f"{{{max((least or 0) - 1, 0)},{'' if most is None else most - 1}}}"
        items = "" if most == 0 else f'({item} ("," {space} {item}){repeats} {space}){"" if least else "?"}'
        return self._rules.either(f'"[" {space} {items} "]"')

    def _raw_string(self, schema: Schema, closer: str) -> str:
        """Return a rule for a string that has no escapes, and what closes it."""
        if values := listed_values(schema):
            texts = (self._spell(each + closer) for each in values if isinstance(each, str))
            return self._rules.either(*texts)
        least, most, pattern = schema.get("minLength", 0), schema.get("maxLength", ""), schema.get("pattern")
        terms = [f"/(?s:.{{{least},{most}}})/"] if (least or most != "") and f"{least}{most}".isdigit() else []
        if isinstance(pattern, str) and not (self._lenient and has_look_arounds(pattern)):
            from llguidance import regex_to_lark

            start, body, end = re.fullmatch(r"(\^?)(.*?)((?<!\\)\$)?", pattern, re.DOTALL).groups()  # type: ignore[union-attr]
            terms.append(f"/{'' if start else '(?s:.*)'}(?:{regex_to_lark(body)}){'' if end else '(?s:.*)'}/")
        if not terms:
            return self._rules.named(self._spell.up_to("\0", closer.lstrip()))
        return self._rules.named(self._spell.up_to("\0", closer, f"({' & '.join(terms)})"))


class _TaggedArguments(_JsonArguments):
    """A string is written as it is, and any other value as JSON."""

    def arguments(self) -> str:
        before_key, before_value, after = self._layout.argument_parts
        closer, rest = after.rstrip(), self._spell(after[len(after.rstrip()) :])
        shapes = branches(self._root, self._root) if _properties(self._root) is None else [self._root]
        if (named := _properties(shapes[0])) is None:
            key = self._rules.either(rf"{self._spell(before_key)} /[\w.:-]{{1,64}}/ {self._spell(before_value)}")
            return f"({key} {self._raw_string({}, closer)} {rest})*"

        def member(key: str) -> str:
            kinds = branches(named[key], self._root)
            if any(_kind(each) in ("string", None) for each in kinds):  # a JSON value is such text too
                value = self._raw_string(kinds[0] if len(kinds) == 1 and _kind(kinds[0]) else {}, closer)
            else:
                value = f"{self._value(named[key], 1)} {self._spell(closer)}"
            return f"{self._spell(before_key + key + before_value)} {value} {rest}"

        return self._members(shapes[0], member, "")


class _QuotedArguments(_JsonArguments):
    """Like JSON, but keys are bare and strings have a quote of their own."""

    def _value(self, schema: Any, depth: int) -> str:
        kinds = branches(schema, self._root) if depth <= _MAX_DEPTH else [{}]
        choices = [self._branch(each, depth + 1) for each in kinds]
        return self._rules.either(*choices)

    def _branch(self, schema: Schema, depth: int) -> str:
        quote, kind = self._layout.quote, _kind(schema)
        if kind == "string":
            return f"{self._spell(quote)} {self._raw_string(schema, quote)}"
        if kind == "array":
            return self._array(schema, self._value(schema.get("items"), depth), "")
        if kind == "object" and (named := _properties(schema)) is not None and (named or depth == 1):
            members = self._members(schema, lambda key: f"{literal(key + ':')} {self._value(named[key], depth)}", '","')
            return f'"{{" {members} "}}"'
        if kind == "object":
            member = f"/[\\w.-]{{1,64}}:/ {self._value(schema.get('additionalProperties'), depth)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        return self._anything() if kind is None else self._json(schema)

    def _anything(self) -> str:
        string, member = self._branch({"type": "string"}, 0), "/[\\w.-]{1,64}:/ \0"
        scalar = r"/-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?|true|false|null/"
        nested = f'"[" (\0 ("," \0)*)? "]" | "{{" ({member} ("," {member})*)? "}}"'
        return self._rules.named(f"\0: {string} | {scalar} | {nested}")


def _properties(schema: Schema) -> dict[str, Any] | None:
    """Return None unless it names its properties, the required ones among them."""
    named, required = schema.get("properties"), schema.get("required", [])
    is_named = isinstance(named, dict) and isinstance(required, list) and all(str(key) in named for key in required)
    return named if is_named else None


def _kind(schema: Schema) -> str | None:
    values = listed_values(schema) or [None]
    return (
        schema.get("type") if isinstance(schema.get("type"), str) else "string" if isinstance(values[0], str) else None
    )
