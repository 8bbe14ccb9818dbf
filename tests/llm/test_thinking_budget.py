import pytest

from infercore import LLM, RequestError, SamplingParams
from tests.support.engines import Stateful
from tests.support.scripted import ScriptedLLM
from tests.support.tools import QUESTION, write_with

OPENING = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]<think>"
A = 64


@pytest.mark.parametrize("budget", [0, 1, 7, 300])
async def test_reasoning_is_closed_at_the_budget_while_drafts_go_on_before_it(budget):
    async with Stateful(reply="<think>" + "a" * 400) as llm:
        result = await llm.chat([QUESTION], SamplingParams(thinking_budget=budget))
        accepted = llm.status()["accepted_tokens"]
    assert (result.reasoning_content, result.text) == ("a" * budget, "a" * (400 - budget - len("\n</think>")))
    assert accepted > 300


def test_only_reasoning_counts_and_it_ends_on_a_whole_character(tmp_path):
    with ScriptedLLM(write_with(tmp_path, OPENING.removesuffix("<think>"), plain=["<think>", "</think>"])) as llm:
        for reply, expected in [  # the script goes by position, so each dot gives way to a forced token
            ("<think>abc</think>It is so and so.", ("abc", "It is so and so.")),
            ("No need to <think> about it at all.", ("", "No need to <think> about it at all.")),
            ("<think>ab</think> <think>cd..Yes", ("ab\ncd", "Yes")),
            ("<think>abcd\u20ac..Yes", ("abcd\u20ac", "Yes")),
        ]:
            result = llm.say(f"{reply}</s>", [QUESTION], thinking_budget=5)
            assert (result.reasoning_content, result.text) == expected


@pytest.mark.parametrize("engine", ["native", "onnx", "torch"])
@pytest.mark.parametrize("kind", ["special", "plain"])
def test_it_holds_on_each_engine_for_sampled_answers_under_a_format(tmp_path, engine, kind):
    with LLM(write_with(tmp_path, OPENING, **{kind: ["<think>", "</think>"]}), engine=engine, threads=1) as llm:
        (closer,) = llm.tokenize("</think>", SamplingParams(add_bos=False))
        bias = dict.fromkeys(range(A, A + 3), 100)
        for controls in ({"max_tokens": 65}, {"choices": ["yes"]}, {"max_tokens": 65, "repetition_penalty": 1.1}):
            params = SamplingParams(thinking_budget=60, logit_bias=bias, temperature=1, n=3, **controls)
            for choice in llm.chat([QUESTION], params).choices:
                assert (choice.tokens.index(closer), len(choice.reasoning_content), len(choice.text)) == (61, 60, 3)


async def test_a_plain_prompt_has_no_reasoning_to_limit():
    async with Stateful() as llm:
        with pytest.raises(RequestError, match="thinking_budget needs the messages of a chat"):
            await llm.generate("Go", SamplingParams(thinking_budget=0))
