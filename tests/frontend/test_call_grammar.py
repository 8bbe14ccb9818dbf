"""Each format's grammar: what it allows parses to arguments that fit their schema, and it allows them in any order."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from infercore import RequestError, SamplingParams
from infercore.frontend.chat.conventions import Conventions
from infercore.frontend.chat.formats import FORMATS, GEMMA4, HERMES, QWEN_XML
from infercore.frontend.chat.parser import FormatParser, Reasoning
from infercore.frontend.constraints.grammar import write_grammar
from infercore.frontend.constraints.lexicon import Lexicon
from infercore.frontend.constraints.matcher import GrammarCompiler

SHORT = {"type": "string", "maxLength": 6}
PLACE = {
    "type": "object",
    "properties": {"line": {"type": "integer", "minimum": 0, "maximum": 99}, "name": SHORT, "all": {"type": "boolean"}},
    "required": ["line"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^[0-9]{3}$"},
        "mode": {"enum": ["add", "append"]},
        "count": {"type": "integer", "minimum": -5, "maximum": 500},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
        "near": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/short"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["path"],
    "$defs": {"place": PLACE, "short": SHORT},
}
each_format = pytest.mark.parametrize("layout", FORMATS, ids=lambda layout: layout.name)


class Rig:
    """A vocabulary of single characters and, if they are special, the format's markers."""

    def __init__(self, layout, schema=SCHEMA, is_special=True, strict=True, **controls):
        special = layout.markers if is_special else ()
        self.texts = [*map(chr, range(128)), "\uff5c", "\u2581", *special]
        self.layout, self.schemas = layout, {"edit": schema, "editor": {"properties": {}}}
        self.chat = Conventions(
            format=layout,
            is_own_format=True,
            takes_tools=True,
            takes_documents=False,
            reasoning=Reasoning(*layout.reasoning or ()),
            reasoning_field=None,
            thinks=False,
            special={text: self.texts.index(text) for text in special},
            end_ids=frozenset(),
            response_template=None,
        )
        tools = [{"name": name, "parameters": each, "strict": strict} for name, each in self.schemas.items()]
        self.params = SamplingParams(**{"tools": tools, "tool_choice": "required"} | controls)

    async def start(self):
        lexicon = Lexicon([b"" if text in self.chat.special else text.encode() for text in self.texts])
        self.matcher = await GrammarCompiler(lexicon).start(write_grammar(self.params, self.chat, is_thinking=False))
        return self

    def allows(self, text):
        matcher = self.matcher.copy()
        while text:
            token = max((each for each in self.texts if text.startswith(each)), key=len)
            if not matcher.allowed[self.texts.index(token)]:
                return False
            matcher.accept(self.texts.index(token))
            text = text.removeprefix(token)
        return matcher.may_end

    def sample(self, generator):
        matcher, text = self.matcher.copy(), ""
        while not (matcher.may_end and (not matcher.allowed.any() or generator.random() < 0.5)):
            matcher.accept(token := generator.choice(np.flatnonzero(matcher.allowed).tolist()))
            text += self.texts[token]
        return text

    def read(self, text):
        parser = FormatParser(self.layout, None, self.schemas, parallel=True, is_thinking=False)
        reading = parser.push(text, is_last=True)
        return reading.content, [(call.name, json.loads(call.arguments)) for call in reading.calls]


@each_format
@pytest.mark.parametrize("is_special", [True, False], ids=["special", "plain"])
async def test_whatever_it_allows_is_read_as_calls_that_fit_their_schemas(layout, is_special):
    rig, generator, keys = await Rig(layout, is_special=is_special).start(), random.Random(1), set()
    for _ in range(25):
        content, calls = rig.read(text := rig.sample(generator))
        assert (content, bool(calls)) == ("", True), text
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMA if name == "edit" else {"const": {}})
            keys |= arguments.keys()
    assert keys == SCHEMA["properties"].keys()


@each_format
async def test_arguments_may_come_in_any_order_at_any_depth_but_only_once(layout):
    rig = await Rig(layout).start()
    given = {"count": 5, "edits": [{"all": True, "name": "x", "line": 3}], "path": "007"}
    for keys in itertools.permutations(given):
        assert rig.allows(text := layout.write([("edit", {key: given[key] for key in keys}), ("editor", {})])), text
        assert rig.read(text) == ("", [("edit", given), ("editor", {})])
    for wrong in ({"count": 5}, {"path": "07"}, {"path": "007", "other": 1}, {"path": "007", "edits": [{"all": True}]}):
        assert not rig.allows(layout.write([("edit", wrong)]))
    twice = layout.write([("edit", {"path": "007", "count": 5, "other": 5})]).replace("other", "count")
    assert not rig.allows(twice)


@pytest.mark.parametrize("layout", [HERMES, QWEN_XML, GEMMA4], ids=lambda layout: layout.name)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string"}, 'a\n "b" <c> \\d\n'),
        ({"type": "string", "format": "path", "pattern": "^(?!x).*$"}, "a"),
        ({"type": ["string", "null"]}, None),
        ({"anyOf": [{"type": "integer"}, {"type": "array"}]}, [1, "a", {"b": None}]),
        ({"type": "object"}, {"a": {"b": [True]}}),
        ({"type": "object", "additionalProperties": {"type": "number"}}, {"a": 1.5}),
        ({"type": "array", "uniqueItems": True}, []),
        ({"$ref": "#"}, {"x": {"x": {}}}),
        ({"const": 3}, 3),
        ({"type": "array", "items": PLACE, "maxItems": 1}, [{"line": 1}]),
        ({"type": "string", "pattern": "^a", "minLength": 2}, "ab"),
        ({"type": "object", "additionalProperties": {"type": "string"}}, {"src/a b.py": "x"}),
        ({}, {"a": 1}),
        (True, "a"),
    ],
)
async def test_an_argument_may_have_any_schema(layout, schema, value):
    rig = await Rig(layout, {"properties": {"x": schema}}, strict=False).start()
    assert rig.allows(text := layout.write([("edit", {"x": value})])), text
    assert rig.read(text) == ("", [("edit", {"x": value})])


@pytest.mark.parametrize("layout", [HERMES, QWEN_XML, GEMMA4], ids=lambda layout: layout.name)
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": ["string", "null"], "enum": ["a", None]}, ["a", None]),
        ({"anyOf": [{"const": "a"}, {"const": "b"}, {"type": "null"}]}, ["b", None]),
        ({"enum": [1, 2]}, [2]),
        ({"type": ["string", "null"], "maxLength": 2}, ["zz", None]),
    ],
)
async def test_a_strict_union_is_enforced(layout, schema, values):
    rig = await Rig(layout, {"properties": {"x": schema}}).start()
    assert all(rig.allows(layout.write([("edit", {"x": value})])) for value in values)
    assert not rig.allows(layout.write([("edit", {"x": "zzz"})]))


@pytest.mark.parametrize("layout", [HERMES, QWEN_XML, GEMMA4], ids=lambda layout: layout.name)
async def test_arguments_that_the_schema_does_not_name_mix_with_the_others(layout):
    named = {"a": {"type": "integer"}, "ab": {"type": "integer"}}
    rig = await Rig(layout, {"properties": named, "additionalProperties": {"type": "string"}}).start()
    assert rig.allows(text := layout.write([("edit", given := {"ab": 1, "abc": "12", "a": 2})]))
    assert rig.read(text) == ("", [("edit", given)])
    assert not rig.allows(layout.write([("edit", {"a": "x"})]))


@pytest.mark.parametrize("layout", [HERMES, QWEN_XML, GEMMA4], ids=lambda layout: layout.name)
async def test_a_schema_that_refers_to_itself_many_times_is_written_once(layout):
    named = {f"k{index}": {"$ref": "#"} for index in range(30)}
    rig = await Rig(layout, {"properties": named}, strict=False).start()
    assert rig.allows(layout.write([("edit", {"k9": {"k2": {}, "k1": {}}})]))


@pytest.mark.parametrize("layout", [HERMES, QWEN_XML, GEMMA4], ids=lambda layout: layout.name)
async def test_a_function_may_have_hundreds_of_arguments(layout):
    named = {f"k{index}": {"type": "integer"} for index in range(200)}
    for required in (["k150"], [*named][::2]):
        rig = await Rig(layout, {"properties": named, "required": required}).start()
        assert rig.allows(layout.write([("edit", dict.fromkeys([*required, "k199", "k1"], 1))]))
        assert not rig.allows(layout.write([("edit", dict.fromkeys([*required[:-1], "k199"], 1))]))


@each_format
async def test_only_allowed_tools_are_called_and_plain_answers_stay_free(layout):
    choice = {"allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "editor"}}]}}
    rig = await Rig(layout, strict=False, tool_choice=choice).start()
    assert rig.allows(layout.write([("editor", {})]))
    assert rig.allows(f"{layout.content_opener}No need.")
    assert not rig.allows(layout.write([("edit", {"path": "007"})]))


async def test_a_strict_function_is_refused_what_cannot_be_enforced():
    with pytest.raises(RequestError, match="uniqueItems"):
        await Rig(HERMES, {"properties": {"x": {"type": "array", "uniqueItems": True}}}).start()
