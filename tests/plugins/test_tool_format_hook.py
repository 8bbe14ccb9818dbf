import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from infercore import LLM, EngineError, SamplingParams, hookimpl
from infercore.plugins import Registry, ToolFormat
from tests.support.tools import QUESTION, WEATHER, write_family, write_with

TEMPLATE = (
    "{% if tools %}Own tools: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}{% for c in m.tool_calls %}"
    "({{ c.id }})<use>{{ c.function.name }} {{ c.function.arguments | tojson }}</use>"
    "{% endfor %}{% endfor %}[assistant]"
)


def read(markup):
    name, _, arguments = markup.partition(" ")
    return [(name, json.loads(arguments))], ""


USE = ToolFormat(
    name="use",
    sign=r"<use>\w+ \{",
    opener="<use>",
    call="NAME ARGUMENTS",
    between="</use><use>",
    after="</use>",
    closer="</use>",
    markers=("<use>", "</use>"),
    read=read,
    one_call_per_message=True,
    id_length=4,
)


def opened(folder, tool_format):
    registry = Registry.installed()
    registry.register(SimpleNamespace(infercore_tool_formats=hookimpl(lambda: [tool_format])))
    return LLM(folder, engine="onnx", dtype="float32", threads=1, registry=registry)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with opened(write_with(tmp_path_factory.mktemp("use"), TEMPLATE, USE.markers), USE) as loaded:
        yield loaded


def test_a_model_calls_in_a_plugins_format_by_its_grammar_and_its_parser(llm):
    result = llm.chat([QUESTION], SamplingParams(tools=[WEATHER], tool_choice="required", parallel_tool_calls=False))
    (call,) = result.tool_calls
    assert (result.text, call.name) == ("", "weather")
    assert json.loads(call.arguments)["city"] in ("Oslo", "Lima")
    assert llm.detokenize(result.tokens).startswith("<use>weather {")
    assert llm.detokenize(result.prompt_tokens).startswith("Own tools")


def test_earlier_calls_follow_the_formats_quirks(llm):
    calls = [{"id": f"call_{index}", "function": {"name": "weather", "arguments": "{}"}} for index in range(2)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Sunny."} for call in calls]
    chat = [QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
    prompt = llm.detokenize(llm.tokenize(chat, SamplingParams(tools=[WEATHER])))
    ids = re.findall(r"\[assistant\]\((\w{4})\)<use>", prompt)
    assert len(set(ids)) == 2
    assert re.findall(r"\[tool(\w+)\]", prompt) == ids


def test_a_format_need_not_be_hashable(tmp_path):
    with opened(write_with(tmp_path, TEMPLATE, USE.markers), replace(USE, markers=[*USE.markers])) as llm:
        result = llm.chat(
            [QUESTION], SamplingParams(tools=[WEATHER], tool_choice="required", parallel_tool_calls=False)
        )
    assert [call.name for call in result.tool_calls] == ["weather"]


def test_a_plugins_format_is_tried_before_the_built_in_ones(tmp_path):
    with opened(write_family(tmp_path, "hermes"), replace(USE, sign="<tool_call>")) as llm:
        result = llm.chat([QUESTION], SamplingParams(tools=[WEATHER], tool_choice="required", max_tokens=5))
        assert llm.detokenize(result.tokens) == "<use>"


@pytest.mark.parametrize("changes", [{"sign": "("}, {"opener": ""}, {"call": "ARGUMENTS NAME"}])
def test_a_format_that_could_not_work_is_refused_by_name(changes):
    with pytest.raises(EngineError, match="tool format use"):
        replace(USE, **changes)
