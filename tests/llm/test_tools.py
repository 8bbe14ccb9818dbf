import json

import jsonschema
import pytest

from infercore import LLM, RequestError, SamplingParams
from tests.support.engines import Stateful
from tests.support.tools import CITY, CLOCK, FAMILIES, QUESTION, WEATHER, write_family, write_with

TOOLS = [WEATHER, CLOCK]
CALLS = [{"id": f"call_{i}", "function": {"name": "weather", "arguments": '{"city": "Lima"}'}} for i in range(2)]
HISTORY = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": call["id"], "content": "Sunny."} for call in CALLS),
]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def opened(folder):
    return LLM(folder, engine="onnx", dtype="float32", threads=1)


def prompt_of(llm, messages, **controls):
    return llm.detokenize(llm.tokenize(messages, SamplingParams(**controls)))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    with opened(write_family(tmp_path_factory.mktemp("family"), request.param)) as llm:
        yield request.param, llm


@pytest.mark.slow
def test_a_random_model_is_made_to_call_in_its_own_format(family):
    name, llm = family
    params = SamplingParams(tools=TOOLS, tool_choice="required", n=24, seed=0, temperature=100, max_tokens=1200)
    choices = llm.chat([QUESTION], params).choices
    assert {(choice.text, choice.finish_reason) for choice in choices} == {("", "tool_calls")}
    assert max(len(choice.tool_calls) for choice in choices) > 1
    for call in (call for choice in choices for call in choice.tool_calls):
        jsonschema.validate(json.loads(call.arguments), {"weather": CITY, "clock": {"const": {}}}[call.name])
    sign = {
        "hermes": "<tool_call>\n{",
        "llama3": '"parameters"',
        "mistral": "[TOOL_CALLS][{",
        "mistral named": "[ARGS]",
    }
    assert sign.get(name, "<tool_call>[{") in llm.detokenize(choices[0].tokens)


def test_a_named_function_is_called_once(family):
    params = SamplingParams(tools=TOOLS, tool_choice={"function": {"name": "clock"}}, n=8, temperature=100)
    for choice in family[1].chat(HISTORY, params).choices:
        assert [(call.name, call.arguments) for call in choice.tool_calls] == [("clock", "{}")]


def test_tools_and_history_go_through_the_template_only_if_its_format_is_known(family):
    name, llm = family
    prompt = prompt_of(llm, HISTORY, tools=TOOLS)
    assert ("Own tools" in prompt, "<tools>" in prompt) == (name != "unknown", name == "unknown")
    assert prompt.count('{"city": "Lima"}') == prompt.count("Sunny.") == 2
    assert "Now." not in prompt_of(llm, HISTORY, tools=TOOLS, tool_choice="none")


def test_a_strict_tool_leaves_plain_answers_free(family):
    strict = {"name": "weather", "parameters": CITY, "strict": True}
    result = family[1].chat([QUESTION], SamplingParams(tools=[strict], max_tokens=8, logit_bias={64: 100}))
    assert result.text == "a" * 8


async def test_a_strict_tools_arguments_are_enforced_once_a_call_begins():
    reply = 'Well. <tool_call>[{"name": "weather", "arguments": {"city": "Rome"}}]</tool_call>'
    async with Stateful(reply=reply) as llm:
        for strict, cities in ((False, ["Rome"]), (True, ["Oslo", "Lima"])):
            result = await llm.chat([QUESTION], SamplingParams(tools=[WEATHER["function"] | {"strict": strict}]))
            assert result.text == "Well."
            assert json.loads(result.tool_calls[0].arguments)["city"] in cities


def test_the_default_prompt_suits_a_template_with_no_system_role_and_strict_turns(tmp_path):
    check = "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Take turns.') }}{% endif %}"
    with opened(write_with(tmp_path, PLAIN.replace("[{{", check + "[{{"))) as llm:
        prompt = prompt_of(llm, [*HISTORY, {"role": "user", "content": "And?"}], tools=TOOLS)
    assert prompt.startswith("[user]You can call these functions")
    assert prompt.endswith("Here is what came back: Sunny.\n\nAnd?[assistant]")


@pytest.mark.parametrize("is_special", [True, False])
def test_a_format_waits_for_the_reasoning_that_the_template_opens(tmp_path, is_special):
    template, markers = PLAIN + "{% if enable_thinking %}<think>\n{% endif %}", ["<think>", "</think>"]
    with opened(write_with(tmp_path, template, **{"special" if is_special else "plain": markers})) as llm:
        begin, end = llm.tokenize("<think></think>")[1:]
        controls = {"choices": ["yes"], "logit_bias": {64: 60, end: 55, begin: 70}, "frequency_penalty": 2}
        for thinks in (True, False):  # the second time, the model opens it
            bans = [begin] * thinks
            params = SamplingParams(**controls, banned_token_ids=bans, chat_template_kwargs={"enable_thinking": thinks})
            result = llm.chat([QUESTION], params)
            assert (result.text, result.finish_reason) == ("yes", "stop")
            assert "a" in result.reasoning_content


async def test_stop_strings_are_not_looked_for_in_reasoning_or_calls():
    async with Stateful(reply='<think>a\nb</think><tool_call>[{"name": "clock"}\n]</tool_call>One\nTwo') as llm:
        result = await llm.chat([QUESTION], SamplingParams(tools=TOOLS, stop_on_eol=True))
    assert (result.reasoning_content, result.text, result.tool_calls[0].name) == ("a\nb", "One", "clock")


async def test_a_function_that_is_not_strict_may_have_what_cannot_be_enforced():
    properties = {"x": {"type": "string", "pattern": "^(?!x).*$", "format": "path", "maxLength": 2}}
    tool = {"name": "f", "parameters": {"properties": properties, "required": ["x", "y"]}}
    async with Stateful(reply='<tool_call>[{"name": "f", "arguments": {"x": "a", "y": 1}}]</tool_call>') as llm:
        result = await llm.chat([QUESTION], SamplingParams(tools=[tool], tool_choice="required"))
    assert json.loads(result.tool_calls[0].arguments) == {"x": "a", "y": 1}


@pytest.mark.parametrize("schema", [{"pattern": r"^[^[\]]+$"}, {"maximum": 1.797e308}, {"type": "any"}])
async def test_a_schema_that_will_not_compile_keeps_its_structure_unless_it_is_strict(schema):
    tool = {"name": "f", "parameters": {"properties": {"pattern": schema}, "required": ["pattern"]}}
    async with Stateful(reply='<tool_call>[{"name": "f", "arguments": {"pattern": 1}}]</tool_call>') as llm:
        result = await llm.chat([QUESTION], SamplingParams(tools=[tool], tool_choice="required"))
        assert result.tool_calls[0].arguments == '{"pattern": 1}'
        with pytest.raises(RequestError, match="cannot be enforced"):
            await llm.chat([QUESTION], SamplingParams(tools=[tool | {"strict": True}], tool_choice="required"))


async def test_a_slip_is_not_forgiven_where_it_would_get_round_a_strict_schema():
    async with Stateful(reply=(reply := '{"name": "weather", "arguments": {"city": "Rome"}}')) as llm:
        for strict in (False, True):
            result = await llm.chat([QUESTION], SamplingParams(tools=[WEATHER["function"] | {"strict": strict}]))
            assert (result.text, len(result.tool_calls)) == ((reply, 0) if strict else ("", 1))


def test_a_continued_message_is_inside_the_templates_reasoning_only_if_it_says_so(tmp_path):
    params = SamplingParams(continue_final_message=True, max_tokens=2, logit_bias={64: 100})
    with opened(write_with(tmp_path, PLAIN + "<think>")) as llm:
        for begun, ending, parts in (
            ("So", "<think>\n</think>\n\nSo", ("", "aa")),
            ("<think>Hm", "]<think>Hm", ("aa", "")),
        ):
            result = llm.chat([QUESTION, {"role": "assistant", "content": begun}], params)
            assert llm.detokenize(result.prompt_tokens).endswith(ending)
            assert (result.reasoning_content, result.text) == parts
