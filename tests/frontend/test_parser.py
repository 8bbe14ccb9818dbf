import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infercore.frontend.chat.formats import (
    FORMATS,
    GEMMA4,
    GLM,
    HARMONY,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_NAMED,
    QWEN_XML,
    SMOLLM2,
)
from infercore.frontend.chat.parser import FormatParser, Reasoning

F, G = '{"name": "f", "arguments": {"x": "é"}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", {"x": "é"}), ("g", {})]
TEXT = {"properties": {"x": {"type": "string"}}}
each_format = pytest.mark.parametrize("tool_format", FORMATS, ids=lambda each: each.name)


def parts_of(tool_format, pieces, names=("f", "g"), parallel=True, is_thinking=False, schema=TEXT):
    reasoning, tools = Reasoning(*tool_format.reasoning or ()), dict.fromkeys(names, schema)
    parser = FormatParser(tool_format, reasoning, tools, parallel=parallel, is_thinking=is_thinking)
    return [*map(parser.push, pieces), parser.push("", is_last=True)]


def read(tool_format, pieces, **options):
    parts = parts_of(tool_format, pieces, **options)
    calls = [call for part in parts for call in part.calls]
    for call in calls:
        assert "".join(each.arguments for part in parts for each in part.pieces if each.id == call.id) == call.arguments
    reasoning, content = "".join(part.reasoning for part in parts), "".join(part.content for part in parts)
    return reasoning, content, [(call.name, json.loads(call.arguments)) for call in calls]


def read_both_ways(tool_format, text, **options):
    whole = read(tool_format, [text], **options)
    assert whole == read(tool_format, text, **options)
    return whole


def xml(**values):
    return QWEN_XML.write([("f", values)])


@pytest.mark.parametrize(
    ("tool_format", "text", "content"),
    [
        (HERMES, f"Sure.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "Sure."),
        (HERMES, f"<tool_call>{F}</tool_call><tool_call>{G}", ""),
        (SMOLLM2, f"<tool_call>[\n{F},\n{G}\n]</tool_call> Done.", "Done."),
        (LLAMA3, f"{F}; {G}".replace("arguments", "parameters"), ""),
        (LLAMA3, f"<|python_tag|>{F}\n{G}", ""),
        (MISTRAL, f'[TOOL_CALLS] [{F}, {{"name": "g", "arguments": "{{}}", "id": "123456789"}}]', ""),
        (MISTRAL, f'[TOOL_CALLS][{F}, {{"name": "g", "arguments": null}}] Let me see.', "Let me see."),
        (MISTRAL_NAMED, 'So[TOOL_CALLS]f[ARGS]{"x": "é"}[TOOL_CALLS]g[CALL_ID]123456789[ARGS]{}', "So"),
    ],
)
def test_parallel_calls_in_each_format(tool_format, text, content):
    assert read(tool_format, text) == read(tool_format, [text]) == ("", content, BOTH)
    assert read(tool_format, text, parallel=False)[2] == BOTH[:1]
    assert read(tool_format, text, names=()) == ("", text, [])


@each_format
def test_what_a_format_writes_it_reads_even_with_its_markers_in_a_string(tool_format):
    calls = [("f", {"x": f"{tool_format.closer}{tool_format.opener} NAME"}), ("g", {})]
    assert read(tool_format, tool_format.write(calls)) == ("", "", calls)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (HERMES, 'Look: <tool_call>{"name": "f", "arguments": {</tool_call> and more '),
        (HERMES, '<tool_call>{"name": "h", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"x": 1e999}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "args": {"x": 1}}</tool_call>'),
        (LLAMA3, '{"name": "f", "age": 3}'),
        (HERMES, "<tool_call>" + "[" * 5000),
        (SMOLLM2, "<tool_call>[1]</tool_call> a <tool_"),
        (LLAMA3, ' {"city": "Oslo"}'),
        (MISTRAL_NAMED, "[TOOL_CALLS]"),
    ],
    ids=range(10),
)
def test_markup_that_does_not_parse_comes_back_as_content(tool_format, text):
    assert read(tool_format, text) == ("", text, [])


@pytest.mark.parametrize("tool_format", [HERMES, MISTRAL])
def test_an_answer_that_loops_on_a_broken_call_is_not_read_over_and_over(tool_format):
    def counting(markup):
        lengths.append(len(markup))
        assert len(lengths) < 2000
        raise ValueError

    pieces = [tool_format.write([("unknown", {})])] * 4000
    for cut in (pieces, ["".join(pieces)]):
        lengths = []
        assert read(replace(tool_format, read=counting), cut) == read(tool_format, cut) == ("", "".join(pieces), [])


@each_format
def test_arguments_come_in_pieces_once_the_name_is_known(tool_format):
    words = "a line of\ntext " * 500
    text = tool_format.write([("f", {"x": words})])
    parts = parts_of(tool_format, [text[start : start + 5] for start in range(0, len(text), 5)])
    pieces = [piece for part in parts for piece in part.pieces]
    assert {(piece.index, piece.name) for piece in pieces} == {(0, "f")}
    assert max(len(piece.arguments) for piece in pieces) < 20
    assert json.loads("".join(piece.arguments for piece in pieces)) == {"x": words}
    assert not any(part.pieces for part in parts_of(tool_format, text, names=["g"]))


@each_format
def test_a_call_that_is_cut_off_is_content_and_its_pieces_are_never_whole(tool_format):
    text = tool_format.write([("f", {"x": "abc", "y": [1, 2], "z": "xyz"})])
    for end in range(text.index("xyz") + 3):
        assert read(tool_format, [text[:end]]) == ("", text[:end], [])
        with pytest.raises(json.JSONDecodeError):
            json.loads("".join(each.arguments for part in parts_of(tool_format, text[:end]) for each in part.pieces))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "\n  5\n", "\n  5\n"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, "a</parameter> b", "a</parameter> b"),
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "5.0", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, "1e999", "1e999"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "integer"}, '"5"', 5),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[file.txt]", "[file.txt]"),
        ({"type": "string"}, "use\n<parameter=y>\nso", "use\n<parameter=y>\nso"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"anyOf": [{"type": "string"}, {"type": "object"}]}, '{"a": 1}', {"a": 1}),
        ({"anyOf": [{"type": "string"}, {"type": "object"}]}, "5", "5"),
        ({"$ref": "#/$defs/digits"}, "12", "12"),
        ({"$ref": "#/properties/x"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "007", "007"),
    ],
)
@pytest.mark.parametrize("tool_format", [QWEN_XML, GLM], ids=lambda each: each.name)
def test_an_unquoted_value_is_typed_by_its_schema(tool_format, schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"digits": {"type": "string"}}}
    _, _, [(_, arguments)] = read_both_ways(tool_format, tool_format.write([("f", {"x": text})]), schema=parameters)
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("tool_format", "text", "reasoning", "content"),
    [
        (HERMES, f"```json\n{F}\n```\n", "", ""),
        (QWEN_XML, f"<think>Hm.</think>\n```\n[{F}]\n```", "Hm.", ""),
        (HERMES, F, "", ""),
        (HERMES, f"<tool_call>\n```json\n{F}\n```\n</tool_call>", "", ""),
        (HERMES, f"<tool_call>{F[:-1]}</tool_call>", "", ""),
        (HERMES, f"<tool_call>{F}}}</tool_call>", "", ""),
        (HERMES, "<tool_call>{'arguments': {x: '\\u00e9',}, 'name': 'f'}</tool_call>", "", ""),
        (HERMES, f"<think>Hm.\n<tool_call>{F}</tool_call>", "Hm.", ""),
        (HERMES, f"<think>Hm.\n<tool_call>{F}</tool_call>\n</think>\n", "Hm.", ""),
        (HERMES, f"<think><tool_call>{G}</tool_call>?</think><tool_call>{F}", f"<tool_call>{G}</tool_call>?", ""),
        (HERMES, f"</think>\n\n<tool_call>{F}", "", ""),
        (QWEN_XML, "So:\n" + xml(x="é").removeprefix("<tool_call>\n"), "", "So:"),
        (QWEN_XML, xml(x="é").replace("</parameter>\n", ""), "", ""),
        (QWEN_XML, xml(x="é").replace("</function>", ""), "", ""),
        (QWEN_XML, xml(x="é").removesuffix("</tool_call>"), "", ""),
        (QWEN_XML, xml(x="é").replace("\n", ""), "", ""),
        (QWEN_XML, "<think>Hm.\n" + xml(x="é"), "Hm.", ""),
        (MISTRAL_NAMED, '[TOOL_CALLS]f{"x": "é"}', "", ""),
        (GEMMA4, '<|channel>thought\nHm.<|tool_call>call:f{x: "é"}<tool_call|>', "Hm.", ""),
        (GEMMA4, '<|turn>model\nSo<channel|><|tool_call>call:f{x:<|"|>é<|"|>}', "", "So"),
        (HARMONY, ' to=functions.f<|channel|>commentary json<|message|>{"x": "é"}', "", ""),
        (
            HARMONY,
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So<|end|>"
            '<|start|>assistant<|channel|>analysis to=functions.f <|constrain|>json<|message|>{"x": "é"}',
            "Hm.",
            "So",
        ),
        (GLM, "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>é</arg_value>\n</tool_call>", "", ""),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}, "x": "é"}</tool_call>', "", ""),
        (HERMES, f"First.\n<tool_call>{F}</tool_call> Second.", "", "First.\nSecond."),
    ],
    ids=range(25),
)
def test_the_slips_that_models_make_are_forgiven(tool_format, text, reasoning, content):
    assert read_both_ways(tool_format, text) == (reasoning, content, BOTH[:1])


@pytest.mark.parametrize("text", [f"```json\n{F}\n```\nThat is how.", f"Like so: {F}", '```json\n{"name": "f"}\n```'])
def test_json_in_an_answer_that_says_more_is_no_call(text):
    assert read_both_ways(HERMES, text) == ("", text, [])


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (QWEN_XML, "The syntax is `<function=g></function>`. Shall I?"),
        (
            QWEN_XML,
            xml(x="Write\n<function=g></function>\nand so on").removesuffix(
                "\n</parameter>\n</function>\n</tool_call>"
            ),
        ),
        (HERMES, "<tool_call>{'name': 'f', 'arguments': {'x': 'Write " + HERMES.write(BOTH[1:])),
        (HERMES, '<tool_call>{"name": "f", "path_id": "a"}</tool_call>'),
    ],
    ids=["in prose", "in a value", "in a string", "with stray arguments"],
)
def test_a_call_that_is_only_quoted_or_would_lose_arguments_is_not_run(tool_format, text):
    assert read_both_ways(tool_format, text) == ("", text, [])


def test_a_missing_tag_is_forgiven_before_another_of_the_functions_arguments():
    schema = {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"x": {"type": "string"}, "y": {"type": "string"}}}}}
    text = xml(x="1", y="2").replace("</parameter>\n", "")
    assert read_both_ways(QWEN_XML, text, schema=schema)[2] == [("f", {"x": "1", "y": "2"})]


@each_format
def test_a_run_of_white_space_anywhere_loses_nothing(tool_format):
    text, run = tool_format.write([("f", {"x": "ab"})]), "\n" * 1500
    for place in range(0, len(text), 9):
        _, content, calls = read(tool_format, [text[:place], *[run[:50]] * 30, text[place:]])
        assert calls or content == text[:place] + run + text[place:] or tool_format.filler


def test_a_string_may_have_raw_line_ends_and_unknown_escapes():
    text = '<tool_call>{"name": "f", "arguments": {"x": "a\n\\d\\ud83d\\ude00\\ud83d"}}'
    assert read_both_ways(HERMES, text) == ("", "", [("f", {"x": "a\n\\d😀\ud83d"})])


def test_channels_may_come_anywhere_and_need_no_tools():
    text = (
        "<|channel|>commentary<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes"
    )
    assert read_both_ways(HARMONY, text, names=()) == ("Hm.", "Yes", [])
    assert read_both_ways(GEMMA4, "Yes<|channel>thought\nHm.<channel|><channel|>", names=()) == ("Hm.", "Yes", [])


def test_a_long_argument_may_hold_hundreds_of_closers():
    calls = [("f", {"x": f"{'a' * 100}</tool_call>" * 300})]
    assert read(HERMES, [HERMES.write(calls)]) == ("", "", calls)


def test_reasoning_is_only_at_the_start():
    assert read(HERMES, "\n<think>\nHm. <tool_call>\n</think>\n\nYes <think>") == (
        "Hm. <tool_call>",
        "Yes <think>",
        [],
    )
    assert read(HERMES, "Hm.</think> Yes", is_thinking=True) == ("Hm.", "Yes", [])
    assert read(HERMES, "<think>Hm.</think> Yes", is_thinking=True) == ("Hm.", "Yes", [])
    assert read(HERMES, "<think>Cut o") == ("Cut o", "", [])
    assert read(HERMES, " <thin") == ("", " <thin", [])
    assert read(LLAMA3, f"<think>Hm.</think>\n{F}") == ("Hm.", "", BOTH[:1])


@each_format
@given(data=st.data(), parallel=st.booleans())
def test_the_parts_do_not_depend_on_how_the_text_is_cut(tool_format, data, parallel):
    call = tool_format.write(BOTH[:1])
    known = [*(tool_format.reasoning or ("<think>", "</think>")), *tool_format.markers, *call.partition("é"), call, F]
    words = data.draw(st.lists(st.sampled_from([*known, "```", *"[]{ \na<"]), max_size=12))
    assert read_both_ways(tool_format, "".join(words), parallel=parallel) == read(tool_format, words, parallel=parallel)
