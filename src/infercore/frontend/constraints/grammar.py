"""Writes what a request asks of its answer's text as a grammar, in llguidance's dialect of Lark."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from infercore.contract import RequestError, SamplingParams
from infercore.contract.params import amended
from infercore.frontend.chat.conventions import Conventions
from infercore.frontend.chat.tool_choice import callable_functions, may_call_several, must_call, needs_grammar
from infercore.frontend.constraints.call_grammar import call_rules
from infercore.frontend.constraints.lark import Speller, coarse, json_rule, literal

# Forcing would allow only one way to cut fixed text into tokens, and bad_words may ban that one.
_HEADER = '%llguidance {"no_forcing": true}\nANY: /(?s:.*)/\nGAP: /[ \\n]{1,4}/\n'


@dataclass(frozen=True)
class Grammar:
    """`param` is the control to blame for its faults. One that `is_simple` has no schema or pattern of the caller's."""

    lark: str
    param: str
    is_simple: bool


def write_grammar(params: SamplingParams, chat: Conventions | None, *, is_thinking: bool) -> Grammar | None:
    """Return None if any text will do. A chat's model may reason first, and the prompt may have begun that."""
    if not needs_grammar(params):
        return None
    functions, is_forced = callable_functions(params), must_call(params)
    param, shape = ("tools", None) if is_forced else _shape(params)
    if params.continue_final_message and (shape or is_forced):
        raise RequestError(f"{param} is of a whole answer, so it cannot continue a message.", param)
    is_simple = not functions and (param == "choices" or params.response_format == {"type": "json_object"})
    rules = [shape] if shape else []
    if chat is None:
        return Grammar(_HEADER + "\n".join(["start: shape", *rules]), param, is_simple)
    spell, layout, markers = Speller(chat.special), chat.format, chat.reasoning
    plain = "" if params.continue_final_message else spell(layout.content_opener)
    body = f"{plain} shape"
    if functions:
        rules += call_rules(functions, layout, spell, may_call_several(params))
        opened = f"{spell(layout.opener)}{'?' * layout.is_bare} calls"
        if is_forced or shape:
            body = opened if is_forced else f"{opened} | {body}"
        elif layout.is_bare:
            body = f"{opened} | /\\s*[^{{\\s](?s:.*)/"
        elif layout.content_opener:
            body = f"{opened} | {plain} ANY"
        else:
            body = "ANY | preface calls"
            rules.append(spell.up_to("preface", layout.opener))
    start = "body"
    if is_thinking or chat.thinks:
        rules.append(spell.up_to("thought", markers.closer))
        start = "thought GAP? body" if is_thinking else f"({spell(markers.opener)} thought GAP?)? body"
    return Grammar(_HEADER + "\n".join([f"start: {start}", f"body: {body}", *rules]), param, is_simple)


def coarsened(params: SamplingParams) -> SamplingParams:
    """Return them with only the structure of each schema that is not strict, for when the whole will not compile."""

    def loose(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
        return holder if holder.get("strict") or key not in holder else {**holder, key: coarse(holder[key])}

    layout = params.response_format
    if isinstance(layout, Mapping) and "json_schema" in layout:
        layout = {**layout, "json_schema": loose(layout["json_schema"], "schema")}
    tools = tuple({**tool, "function": loose(tool["function"], "parameters")} for tool in params.tools)
    return amended(params, response_format=layout, tools=tools)


def _shape(params: SamplingParams) -> tuple[str, str | None]:
    if isinstance(params.response_format, Mapping):
        described = params.response_format.get("json_schema", {})
        rule = json_rule(described.get("schema", {"type": "object"}), lenient=not described.get("strict"))
        return "response_format", f"shape: {rule}"
    if params.regex is not None:
        from llguidance import regex_to_lark

        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
            raise RequestError("regex ends in a lone backslash.", "regex")
        return "regex", f"shape: /{regex_to_lark(params.regex)}/"
    if params.choices:
        if not (allowed := [text for text in params.choices if not any(word in text for word in params.bad_words)]):
            raise RequestError("Each of the choices has one of the bad_words.", "choices")
        return "choices", f"shape: CHOICE\nCHOICE: {' | '.join(map(literal, allowed))}"
    return "tools", None
