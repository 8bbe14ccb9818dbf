"""Many prompts in one call."""

import pickle

import pydantic
import pytest

from infercore import LLM, EngineError, RequestError, SamplingParams
from infercore.contract.errors import ContextLengthError
from tests.support.engines import Poisoned, Stateful

PARAMS = SamplingParams(max_tokens=5, temperature=0)


@pytest.fixture(scope="module")
def llm():
    with LLM("dummy-stateful", engine="dummy", max_context=200) as loaded:
        yield loaded


def texts(results):
    return [each.text for each in results]


def test_any_iterable_of_prompts_or_of_conversations_will_do(llm):
    prompts = ["a", "b", "c"]
    expected = [llm.generate(prompt, PARAMS)[0].text for prompt in prompts]
    for given in (iter(prompts), dict.fromkeys(prompts).keys(), map(llm.tokenize, prompts)):
        assert texts(llm.generate(given, PARAMS)) == expected
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    expected = [llm.chat(chat, PARAMS).text for chat in chats]
    assert texts(llm.chat(chats, PARAMS)) == texts(llm.chat(iter(chats), [PARAMS] * 3)) == expected
    assert len(set(expected)) == 3


def test_an_error_names_its_prompt_before_any_is_answered(llm):
    with pytest.raises(ContextLengthError, match=r"^prompts\[700\]: ") as raised:
        llm.generate(["a"] * 700 + ["x" * 300], PARAMS)
    assert (raised.value.index, str(pickle.loads(pickle.dumps(raised.value)))) == (700, str(raised.value))
    with pytest.raises(ContextLengthError, match=r"^(?!prompts)"):
        llm.generate("x" * 300, PARAMS)


async def test_the_others_can_be_kept_whether_a_prompt_is_refused_or_fails():
    async with Stateful(Poisoned, max_context=200) as llm:
        results = await llm.generate([None, "a", "x" * 300, "b!", "c"], PARAMS, return_exceptions=True)
        assert texts(results[1::3]) == texts(await llm.generate(["a", "c"], PARAMS))
        errors = [(type(results[index]), results[index].index) for index in (0, 2, 3)]
        assert errors == [(RequestError, 0), (ContextLengthError, 2), (EngineError, 3)]


def test_there_is_a_bar_only_on_a_terminal_or_on_request(llm, capsys):
    llm.generate(["a", "b"], PARAMS)
    assert capsys.readouterr() == ("", "")
    llm.generate(["a", "b"], PARAMS, progress=True)
    assert "2/2" in capsys.readouterr().err


def test_a_pydantic_class_shapes_the_answer(llm):
    class Verdict(pydantic.BaseModel):
        wet: bool

    (result,) = llm.generate("a", SamplingParams(response_format=Verdict, max_tokens=100, seed=1))
    assert Verdict.model_validate_json(result.text, extra="forbid").wet in (True, False)
