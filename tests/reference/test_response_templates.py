"""A checkpoint's `response_template`, against the parser of `transformers`."""

import json
import logging

import pytest
from transformers.utils.chat_parsing import parse_response

from infercore.frontend.chat.response_template import ResponseTemplate, TemplateParser
from tests.support.checkpoints import edit_json
from tests.support.scripted import ScriptedLLM
from tests.support.tools import FAMILIES, QUESTION, WEATHER, write_family

PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "count": {"type": "integer"}}}
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAGS = {"tag_pattern": r"<(?P<key>\w+)( (?P<kind>\w+))?>(?P<value>.*?)</\1>"}
BY_KIND = TAGS | {"value_parser_by": {"group": "kind", "parsers": {"n": {"name": "int"}}}}
OPENED = {"open_pattern": r"\s*<do (?P<name>\w+)>", "close": "</do>", "transform": NAMED}
EACH = {"open": "<do>", "close": "</do>", "repeats": False, "transform_each": True}
CALLS = [
    (OPENED | {"content": "json"}, '<do f>{"path": "007", "count": 5}</do>'),
    (
        OPENED | {"content": "json", "content_args": {"unquoted_keys": True, "string_delims": [["«", "»"]]}},
        "<do f>{path:«007»,count:5}</do>",
    ),
    (OPENED | {"content": "xml-inline", "content_args": TAGS}, "<do f><path>007</path><count>5</count></do>"),
    (OPENED | {"content": "xml-inline", "content_args": BY_KIND}, "<do f><path>007</path><count n>5</count></do>"),
    (OPENED | {"content": "kv-lines", "content_args": {"kv_sep": "="}}, "<do f>\npath = 007\ncount=5\n</do>"),
    (
        EACH
        | {"content": "python-call-list", "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}}},
        "<do>[f(path='007', count=5)]</do>",
    ),
    (
        {"open": ["<do>", "<do!>"], "close_pattern": r"</do>|\Z", "content": "json"}
        | {"transform": {"function": {"name": "{content.tool}", "arguments": "{content.with}"}}},
        '<do!>{"tool": "f", "with": {"path": "007", "count": 5}}',
    ),
]


def spec(calls, **fields):
    usual = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {"close_pattern": r"\s*</s>"}}
    return {"start_anchor": "assistant", "fields": usual | {"tool_calls": {"repeats": True} | calls} | fields}


def read(template, pieces, prompt=""):
    template = ResponseTemplate(template)
    parser = TemplateParser(template, {"f": PARAMETERS}, parallel=True, reply_start=template.reply_start(prompt))
    parts = [*map(parser.push, pieces), parser.push("", is_last=True)]
    calls = [{"name": call.name, "arguments": json.loads(call.arguments)} for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize(("calls", "markup"), CALLS, ids=range(len(CALLS)))
@pytest.mark.parametrize(("prompt", "start"), [("<hm> assistant", "<hm>"), ("user assistant<hm>\n", "")])
def test_a_reply_is_read_as_transformers_reads_it(calls, markup, prompt, start):
    text, tools = f"{start}Let me see.\n</hm>\nOne moment.\n{markup}", [{"name": "f", "parameters": PARAMETERS}]
    message = parse_response(text, spec(calls), prefix=prompt, tools=tools)
    expected = message["thinking"], message["content"], [call["function"] for call in message["tool_calls"]]
    assert read(spec(calls), [text], prompt) == read(spec(calls), text, prompt) == expected
    assert expected == ("Let me see.", "One moment.", [{"name": "f", "arguments": {"path": "007", "count": 5}}])


def test_text_outside_any_region_is_left_out_and_regions_are_joined():
    fields = {"content": {"open": "<say>", "close": "</say>", "repeats": True, "join": "; "}}
    text = "header<say> a </say>header<say>b</say>"
    template = {"start_anchor": "x", "fields": fields}
    assert read(template, text)[1] == parse_response(text, template, prefix="")["content"] == "a; b"


@pytest.mark.parametrize("text", ["<do f>{</do> on", "<do g>{}</do>", "<do f>[1]</do>", '<do f>{"path": "a'])
def test_a_region_that_is_no_call_is_content(text):
    assert read(spec(CALLS[0][0]), text) == ("", text, [])


@pytest.mark.parametrize("pattern", [r"(a|aa)+\1(?<!a)", "(?=a)", "b*"])
def test_a_pattern_that_is_slow_or_matches_nothing_loses_no_text(pattern):
    template = spec({"open_pattern": pattern, "close_pattern": "x*", "content": "json"})
    assert read(template, ["a" * 60, "c"]) == ("", "a" * 60 + "c", [])


def with_template(folder, family, template):
    edit_json(write_family(folder, family) / "tokenizer_config.json", response_template=template)
    return ScriptedLLM(folder)


def test_a_model_of_an_unknown_format_calls_by_its_response_template(tmp_path):
    calls = {"open_pattern": r"<invoke (?P<name>\w+) ", "close": ">", "content": "json", "transform": NAMED}
    with with_template(tmp_path, "unknown", spec(calls)) as llm:
        result = llm.say("<hm>Hm.</hm><invoke weather {'city': 'Oslo'}></s>", [QUESTION], tools=[WEATHER])
        assert (result.reasoning_content, result.text, result.finish_reason) == ("Hm.", "", "tool_calls")
        assert result.tool_calls[0].arguments == '{"city": "Oslo"}'
        assert llm.detokenize(result.prompt_tokens).startswith("Own tools")
        # It gives no grammar, so a forced call is in the default format.
        reply = '<tool_call>[{"name": "weather", "arguments": {"city": "Lima"}}]</tool_call></s>'
        forced = llm.say(reply, [QUESTION], tools=[WEATHER], tool_choice="required")
        assert forced.tool_calls[0].arguments == '{"city": "Lima"}'


def test_a_known_format_that_it_agrees_with_still_forgives_slips(tmp_path):
    opener, closer = FAMILIES["hermes"][1]
    calls = {"open": opener, "close": closer, "content": "json", "transform": {"function": "{content}"}}
    with with_template(tmp_path, "hermes", spec(calls)) as llm:
        reply = '<hm>Hm.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}</tool_call></s>'
        result = llm.say(reply, [QUESTION], tools=[WEATHER])
    assert (result.reasoning_content, result.finish_reason) == ("Hm.", "tool_calls")


@pytest.mark.parametrize(
    "template",
    [
        [],
        {"version": 2},
        spec({"open_pattern": "("}),
        spec({"open_pattern": "((a{999}){999}){999}"}),
        spec({"open": 1}),
    ],
    ids=range(5),
)
def test_one_that_cannot_be_followed_is_passed_over_with_a_warning(tmp_path, template, caplog):
    with caplog.at_level(logging.WARNING), with_template(tmp_path, "hermes", template) as llm:
        assert llm.say("<think>Hm.</think>Yes</s>", [QUESTION]).text == "Yes"
    assert "response_template is passed over" in caplog.text
