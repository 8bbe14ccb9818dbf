"""Writes what a request asks of its answer's text as a grammar, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infercore.contract import RequestError, SamplingParams
from infercore.frontend.chat.conventions import Conventions
from infercore.frontend.chat.formats import END_THINK, THINK

# Forcing would allow only one way to cut fixed text into tokens, and bad_words may ban that one.
_HEADER = '%llguidance {"no_forcing": true}\nANY: /(?s:.*)/\nGAP: /[ \\n]{1,4}/\n'
# With no bound, a model that is at a loss writes white space until max_tokens.
_WHITE_SPACE = r"\x20|\x0A[\x20\x09]{0,24}"


@dataclass(frozen=True)
class Grammar:
    """`param` is the control to blame for its faults. One that `is_simple` has no schema or pattern of the caller's."""

    lark: str
    param: str
    is_simple: bool


def write_grammar(params: SamplingParams, chat: Conventions | None, *, is_thinking: bool) -> Grammar | None:
    """Return None if any text will do. A chat's model may reason first, and the prompt may have begun that."""
    functions = [tool["function"] for tool in params.tools] if params.tool_choice != "none" else []
    if isinstance(params.tool_choice, Mapping):
        functions = [each for each in functions if each["name"] == params.tool_choice["function"]["name"]]
    must_call = bool(functions) and params.tool_choice != "auto"
    param, shape = ("tools", None) if must_call else _shape(params)
    if not (shape or must_call or any(each.get("strict") for each in functions)):
        return None
    if params.continue_final_message and (shape or must_call):
        raise RequestError(f"{param} is of a whole answer, so it cannot continue a message.", param)
    rules = [shape] if shape else []
    body = "shape"
    if chat is not None and functions:
        spell = _Speller(chat.special)
        rules += _calls(functions, chat, params.parallel_tool_calls and not isinstance(params.tool_choice, Mapping))
        opener = spell(chat.format.opener)
        opened = f"{opener}{'?' * chat.format.is_bare} calls"
        if must_call or shape:
            body = opened if must_call else f"{opened} | shape"
        elif chat.format.is_bare:
            body = f"{opened} | /\\s*[^{{\\s](?s:.*)/"
        else:
            body = "ANY | preface calls"
            rules.append(spell.up_to("preface", chat.format.opener))
    start = "body"
    if chat is not None and (is_thinking or chat.thinks):
        rules.append(_Speller(chat.special).up_to("thought", END_THINK))
        start = "thought GAP? body" if is_thinking else f"({_Speller(chat.special)(THINK)} thought GAP?)? body"
    is_simple = not functions and (param == "choices" or params.response_format == {"type": "json_object"})
    return Grammar(_HEADER + "\n".join([f"start: {start}", f"body: {body}", *rules]), param, is_simple)


def _shape(params: SamplingParams) -> tuple[str, str | None]:
    if params.response_format is not None:
        schema = params.response_format.get("json_schema", {}).get("schema", {"type": "object"})
        return "response_format", f"shape: {_json(schema, lenient=False)}"
    if params.regex is not None:
        from llguidance import regex_to_lark

        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
            raise RequestError("regex ends in a lone backslash.", "regex")
        return "regex", f"shape: /{regex_to_lark(params.regex)}/"
    if params.choices:
        if not (allowed := [text for text in params.choices if not any(word in text for word in params.bad_words)]):
            raise RequestError("Each of the choices has one of the bad_words.", "choices")
        return "choices", f"shape: CHOICE\nCHOICE: {' | '.join(map(_literal, allowed))}"
    return "tools", None


def _calls(functions: Sequence[Mapping[str, Any]], chat: Conventions, parallel: bool) -> list[str]:
    """The rules for what follows the opener."""
    spell, layout = _Speller(chat.special), chat.format
    head, tail = layout.call.split("ARGUMENTS")
    further = f"({spell(layout.between)} call)*" if parallel else ""
    rules = [
        f"calls: {spell(layout.before)} call {further} {spell(layout.after)}",
        f"call: {' | '.join(f'call{index}' for index in range(len(functions)))}",
    ]
    for index, function in enumerate(functions):
        schema = {**function.get("parameters", {"properties": {}}), "type": "object"}
        if not function.get("strict"):
            schema = _without_look_arounds(schema)
        named, required = schema.get("properties"), schema.get("required", [])
        names_all = (
            isinstance(named, dict) and isinstance(required, list) and all(str(key) in named for key in required)
        )
        if names_all and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            schema.setdefault("additionalProperties", False)  # a function takes only the arguments that it names
        arguments = _json(schema, lenient=not function.get("strict"))
        rules.append(f"call{index}: {spell(head.replace('NAME', function['name']))} {arguments} {spell(tail)}")
    return rules


def _without_look_arounds(value: Any) -> Any:
    """llguidance passes over unknown keywords if asked, but not over patterns that it cannot compile."""
    if isinstance(value, list):
        return list(map(_without_look_arounds, value))
    if not isinstance(value, dict):
        return value
    is_beyond = isinstance(pattern := value.get("pattern"), str) and re.search(r"\(\?<?[=!]|\\[1-9bB]", pattern)
    return {key: _without_look_arounds(item) for key, item in value.items() if key != "pattern" or not is_beyond}


@dataclass(frozen=True)
class _Speller:
    """A marker that is a special token has no text to match, so it goes by its id."""

    special: Mapping[str, int]

    def __call__(self, text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, self.special))})", text) if self.special else [text]
        return " ".join(
            f"<[{self.special[part]}]>" if part in self.special else _literal(part) for part in parts if part
        )

    def up_to(self, rule: str, marker: str) -> str:
        return f"{rule}{'' if marker in self.special else '[lazy]'}: ANY {self(marker)}"


def _json(schema: Mapping[str, Any], *, lenient: bool) -> str:
    """A `lenient` schema's keywords that cannot be enforced are passed over, and not refused."""
    options = {"whitespace_pattern": _WHITE_SPACE, "lenient": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': options}, ensure_ascii=False)}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
