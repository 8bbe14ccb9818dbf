import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from infercore.frontend.chat.formats import FORMATS, HERMES, LLAMA3, MISTRAL, MISTRAL_NAMED, SMOLLM2, read_objects
from infercore.frontend.chat.parser import OutputParser

F, G = '{"name": "f", "arguments": {"x": "é"}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", {"x": "é"}), ("g", {})]


def read(tool_format, pieces, names=("f", "g"), parallel=True, is_thinking=False):
    reader = OutputParser(tool_format, names, parallel=parallel, is_thinking=is_thinking, may_think=True)
    parts = [*map(reader.push, pieces), reader.push("", is_last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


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


@pytest.mark.parametrize("tool_format", FORMATS)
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
        return read_objects(markup)

    pieces = [tool_format.write([("unknown", {})])] * 4000
    for cut in (pieces, ["".join(pieces)]):
        lengths = []
        assert read(replace(tool_format, read=counting), cut) == ("", "".join(pieces), [])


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
    assert read(HERMES, "<think>Cut o") == ("Cut o", "", [])
    assert read(HERMES, " <thin") == ("", " <thin", [])
    assert read(LLAMA3, f"<think>Hm.</think>\n{F}") == ("Hm.", "", BOTH[:1])


WORDS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "f[ARGS]{}",
    F,
    *"[]{ \na<",
]


@given(st.sampled_from(FORMATS), st.lists(st.sampled_from(WORDS), max_size=12), st.booleans())
def test_the_parts_do_not_depend_on_how_the_text_is_cut(tool_format, words, parallel):
    text = "".join(words)
    whole = read(tool_format, [text], parallel=parallel)
    assert read(tool_format, text, parallel=parallel) == read(tool_format, words, parallel=parallel) == whole
