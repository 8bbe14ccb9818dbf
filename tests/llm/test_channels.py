"""Models whose reasoning and calls lie between special tokens of their own."""

import json

import pytest

from infercore.frontend.chat.formats import GEMMA4, HARMONY
from tests.support.scripted import ScriptedLLM
from tests.support.tools import QUESTION, WEATHER, write_with

OWN_TOOLS = "{% if tools %}Own tools: {{ tools | tojson }}{% endif %}"
HARMONY_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    " to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
)
GEMMA_TEMPLATE = (
    "{% for m in messages %}<|turn>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name }}{{ c.function.arguments }}<tool_call|>"
    "{% endfor %}</s>{% endfor %}<|turn>model"
)
ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    special = [*HARMONY.markers, *HARMONY.ends]
    with ScriptedLLM(write_with(tmp_path_factory.mktemp("harmony"), OWN_TOOLS + HARMONY_TEMPLATE, special)) as llm:
        yield llm


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    special = [*GEMMA4.markers, *GEMMA4.ends]
    with ScriptedLLM(write_with(tmp_path_factory.mktemp("gemma"), OWN_TOOLS + GEMMA_TEMPLATE, special)) as llm:
        yield llm


def parts(result):
    calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
    return result.reasoning_content, result.text, calls, result.finish_reason


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_round_trip_in_harmony(harmony, choice):
    call = HARMONY.write([("weather", {"city": "Oslo"})])
    asking = harmony.say(f"{ANALYSIS.format('Hm.')}{call}<|call|>", [QUESTION], tools=[WEATHER], tool_choice=choice)
    assert parts(asking) == ("Hm.", "", [("weather", {"city": "Oslo"})], "tool_calls")
    chat = [QUESTION, asking.message, {"role": "tool", "content": "Snow."}]
    answer = harmony.say(f"{FINAL}It snows.<|return|>", chat, tools=[WEATHER])
    assert parts(answer) == ("", "It snows.", [], "stop")
    assert ANALYSIS.format("Hm.") in harmony.detokenize(answer.prompt_tokens)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_in_gemmas_tokens(gemma, choice):
    reply = f"<|channel>thought\nHm.<channel|>{GEMMA4.write([('weather', {'city': 'Lima'})])}<|tool_response>"
    result = gemma.say(reply, [QUESTION], tools=[WEATHER], tool_choice=choice)
    assert parts(result) == ("Hm.", "", [("weather", {"city": "Lima"})], "tool_calls")


def test_a_format_and_a_continued_message_are_in_the_final_channel(harmony):
    result = harmony.say(f"{ANALYSIS.format('Hm.')}{FINAL}no<|return|>", [QUESTION], choices=["yes", "no"])
    assert parts(result) == ("Hm.", "no", [], "stop")
    chat = [QUESTION, {"role": "assistant", "content": "It"}]
    result = harmony.say(" snows.<|return|>", chat, continue_final_message=True)
    assert harmony.detokenize(result.prompt_tokens).endswith(f"{FINAL}It")
    assert parts(result) == ("", " snows.", [], "stop")


def test_a_thinking_budget_closes_the_channel(harmony):
    forced = "x" * len("12assistant")  # the script goes by position
    reply = f"<|channel|>analysis<|message|>abc{forced}{FINAL}Yes<|return|>"
    assert parts(harmony.say(reply, [QUESTION], thinking_budget=3)) == ("abc", "Yes", [], "stop")


def test_the_markers_of_reasoning_are_those_that_the_template_writes(tmp_path):
    thought = "{% if m.reasoning_content %}<my:think>{{ m.reasoning_content }}</my:think>{% endif %}"
    template = "{% for m in messages %}[{{ m.role }}]" + thought + "{{ m.content }}{% endfor %}[assistant]"
    with ScriptedLLM(write_with(tmp_path, template, ["<my:think>", "</my:think>"])) as llm:
        result = llm.say("<my:think>Hm.</my:think> Yes <think></s>", [QUESTION])
    assert parts(result) == ("Hm.", "Yes <think>", [], "stop")
