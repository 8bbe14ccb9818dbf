import asyncio
import json
import re
import threading

import jsonschema
import pytest

from infercore import LLM, OverloadedError, RequestError, SamplingParams
from infercore.frontend.constraints import matcher
from tests.support.engines import Stateful, until

PAIR = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/digit"}, "é": {"type": "string", "maxLength": 3}},
    "required": ["a", "é"],
    "additionalProperties": False,
    "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
}


def shaped(schema, strict=True):
    described = {"name": "any", "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": described}}


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, engine="onnx", dtype="float32", threads=1) as model:
        yield model


def texts(llm, **controls):
    (result,) = llm.generate("Go", SamplingParams(**{"max_tokens": 300, "n": 12, "seed": 1} | controls))
    assert {choice.finish_reason for choice in result.choices} == {"stop"}
    return [choice.text for choice in result.choices]


def test_a_random_model_keeps_to_a_schema(llm):
    for text in texts(llm, **shaped(PAIR), ignore_eos=True):
        jsonschema.validate(json.loads(text), PAIR)


def test_json_object_gives_an_object(llm):
    closing = {ord(character) - ord("!"): 4 for character in '"}]1'}
    assert all(
        type(json.loads(t)) is dict for t in texts(llm, response_format={"type": "json_object"}, logit_bias=closing)
    )


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-c]+\n", "(?i)yes|no", "[😀é]{2}", "a{0}"])
def test_a_regular_expression_is_matched_whole(llm, pattern):
    assert all(re.fullmatch(pattern, text) for text in texts(llm, regex=pattern))


def test_choices_may_be_any_text_and_may_begin_one_another(llm):
    choices = ["a", "ab", 'say "\\"\n\x00\x7f', "中", "</s>"]
    assert set(texts(llm, choices=choices, n=64, temperature=100)) == set(choices)


def test_a_complete_answer_stops_at_once_and_a_cut_one_says_so(llm):
    assert texts(llm, choices=["abc"], max_tokens=3, min_tokens=3, n=1) == ["abc"]
    assert texts(llm, choices=["abc"], min_tokens=9, n=1) == ["abc"]
    assert texts(llm, choices=["cat", "dog"], bad_words=["at"]) == ["dog"] * 12
    assert llm.generate("Go", SamplingParams(regex="ab", bad_words=["b"], max_tokens=1))[0].text == "a"
    assert llm.generate("Go", SamplingParams(choices=["abc"], max_tokens=2))[0].finish_reason == "length"


async def test_a_dead_end_fails_only_its_own_request():
    async with Stateful() as llm:
        doomed, other = SamplingParams(regex="abc", bad_words=["bc"]), SamplingParams(max_tokens=9)
        error, (result,) = await asyncio.gather(
            *(llm.generate("Go", p) for p in (doomed, other)), return_exceptions=True
        )
    assert isinstance(error, RequestError)
    assert len(result.tokens) == 9


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(4000)} | {"4000": {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "text"}, "Invalid type: text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "other.json"}, "does not fetch"),
        ({"$ref": "#"}, "No text can match"),
        ({"description": "x" * 2**17}, "the limit is 131072"),
        (CHAIN, "too intricate"),  # in this process, it would overflow the stack
    ],
    ids=range(7),
)
def test_a_bad_schema_is_refused(llm, schema, message):
    with pytest.raises(RequestError, match=message) as raised:
        texts(llm, **shaped(schema))
    assert raised.value.param == "response_format"
    assert "%json" not in str(raised.value)


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(llm):
    email = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]*@[a-z.]+$", "maxLength": 12}
    tags = {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True, "maxItems": 2}
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "properties": {"email": email, "tags": tags, "id": {"type": "string", "format": "cuid", "maxLength": 2}},
        "required": ["email", "tags", "id"],
        "propertyNames": {"type": "string"},
        "additionalProperties": False,
    }
    for value in map(json.loads, texts(llm, **shaped(schema, strict=False))):
        assert "@" in value["email"]
        assert set(value["tags"]) <= {1, 2}
    with pytest.raises(RequestError, match="cannot be enforced"):
        texts(llm, **shaped(schema))


async def test_other_answers_go_on_while_a_schema_compiles(monkeypatch):
    began, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(matcher, "_try_out", lambda _: began.set() or (may_end.wait(60) and ""))
    async with Stateful() as llm:
        slow = asyncio.create_task(llm.generate("Go", SamplingParams(**shaped({"type": "null"}))))
        await until(began.is_set)
        assert (await llm.generate("Go", SamplingParams(choices=["other"])))[0].text == "other"
        assert not slow.done()
        may_end.set()
        assert (await slow)[0].text == "null"


async def test_a_compilation_that_a_busy_machine_timed_out_is_tried_again(monkeypatch):
    params = SamplingParams(**shaped({"type": "null"}))
    async with Stateful() as llm:
        with monkeypatch.context() as patch:
            patch.setattr(matcher, "_TRIAL_S", 1e-6)
            with pytest.raises(OverloadedError, match="too busy to compile response_format"):
                await llm.generate("Go", params)
        assert (await llm.generate("Go", params))[0].text == "null"


async def test_a_grammar_whose_request_has_gone_is_not_compiled(monkeypatch):
    tried, may_end = [], threading.Event()
    monkeypatch.setattr(matcher, "_try_out", lambda grammar: tried.append(grammar) or (may_end.wait(60) and ""))
    async with Stateful() as llm:
        gone = [asyncio.create_task(llm.generate("Go", SamplingParams(regex=text))) for text in "abcdef"]
        await until(lambda: len(tried) == 2)
        for request in gone:
            request.cancel()
        may_end.set()
        assert (await llm.generate("Go", SamplingParams(regex="z")))[0].text == "z"
    assert len(tried) == 3
