"""What gpt-oss needs beyond its tool-call format."""

import json

import pytest

from infercore.frontend.chat.formats import HARMONY
from infercore.frontend.chat.harmony import HarmonyParser, with_known_effort
from infercore.frontend.chat.parser import Reasoning

STRING = {"type": "string"}
TOOLS = {
    "python": {"properties": {"code": STRING, "timeout": {"type": "integer"}}, "required": ["code"]},
    "browser.open": {"properties": {"id": STRING, "cursor": STRING}},
}
START = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CODE = '  print("é")\n'


def read(text, tools, is_cut_off=False):
    found = []
    for pieces in [text], text:
        parser = HarmonyParser(HARMONY, Reasoning(*HARMONY.reasoning), tools, parallel=True, is_thinking=False)
        parts = [*map(parser.push, pieces)]
        parser.is_cut_off = is_cut_off
        parts.append(parser.push("", is_last=True))
        calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
        found.append(("".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls))
    assert found[0] == found[1]
    return found[0]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis to=NAME code",
        "<|channel|>commentary to=NAME <|constrain|>json",
        " to=NAME<|channel|>analysis",
    ],
)
def test_a_message_to_a_built_in_tool_is_a_call_if_that_is_offered_and_otherwise_reasoning(header):
    python, browser = (f"{START}{header.replace('NAME', name)}<|message|>" for name in TOOLS)
    assert read(python + CODE, TOOLS) == ("Hm.", "", [("python", {"code": CODE})])
    assert read(python + '{"code": "1"}', TOOLS) == ("Hm.", "", [("python", {"code": "1"})])
    assert read(browser + '{"id": "a"}', TOOLS) == ("Hm.", "", [("browser.open", {"id": "a"})])
    assert read(browser + "a", TOOLS) == ("Hm.\na", "", [])
    answer = "<|end|><|start|>assistant<|channel|>final<|message|>Set to=x."
    assert read(python + CODE + answer, {}) == (f"Hm.\n{CODE.strip()}", "Set to=x.", [])


def test_code_that_is_cut_off_is_no_call():
    assert read("<|channel|>analysis to=python<|message|>rm(all", TOOLS, is_cut_off=True) == ("", "rm(all", [])


@pytest.mark.parametrize(
    ("variables", "effort"),
    [
        ({}, None),
        ({"enable_thinking": True}, None),
        ({"enable_thinking": False}, "low"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "medium"}, "medium"),
        ({"reasoning_effort": "max"}, "high"),
    ],
)
def test_an_effort_becomes_one_that_the_model_knows(variables, effort):
    assert with_known_effort(variables).get("reasoning_effort") == effort
