"""The controls on real weights."""

import json

import anthropic
import jsonschema
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from infercore import LLM, SamplingParams
from tests.support.processes import serving
from tests.support.reference import TOLERANCE, scores
from tests.support.tools import CITY, QUESTION, WEATHER

pytestmark = pytest.mark.slow

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


PERSON = record(
    name={"type": "string", "maxLength": 10},
    age={"type": "integer", "minimum": 0, "maximum": 120},
    pets={"type": "array", "minItems": 1, "maxItems": 2, "items": record(kind={"enum": ["cat", "dog"]})},
)


def test_a_model_that_is_at_a_loss_does_not_run_out_in_white_space():
    layout = {"type": "json_schema", "json_schema": {"schema": record(ok={"type": "boolean"}, n={"enum": ["a", "b"]})}}
    each = [SamplingParams(response_format=layout, temperature=1, max_tokens=80, seed=seed) for seed in range(20)]
    with LLM(SMOL, threads=1) as llm:
        results = llm.generate([[{"role": "user", "content": "Hi"}]] * 20, each)
    assert {result.finish_reason for result in results} == {"stop"}


@pytest.fixture(scope="module")
def gpt2():
    with LLM(GPT2, engine="native", dtype="float32", threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def server():
    """In float32, since int8 can settle a near tie differently on each kind of CPU."""
    with serving("--model", SMOL, "--engine", "native", "--dtype", "float32", "--threads", 1) as started:
        yield started


def test_dry_breaks_a_loop_that_greedy_decoding_falls_into(gpt2):
    def longest_repeat(**controls):
        tokens = gpt2.generate("I went to the store and", SamplingParams(max_tokens=64, **controls))[0].tokens
        assert len(tokens) == 64
        return max(n for n in range(64) if len({tokens[i : i + n] for i in range(65 - n)}) < 65 - n)

    assert longest_repeat() > 32
    assert longest_repeat(dry_multiplier=0.8, dry_sequence_breakers=[]) < 10  # DRY does not count across a breaker


def test_the_repetition_penalty_is_that_of_transformers(gpt2):
    (result,) = gpt2.generate("I went to the store and", SamplingParams(max_tokens=16, repetition_penalty=1.4))
    network = AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32)
    ids = torch.tensor([result.prompt_tokens])
    expected = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, repetition_penalty=1.4)
    assert list(result.prompt_tokens + result.tokens) == expected[0].tolist()


def test_scores_of_unlike_lengths_are_those_of_transformers_cold_and_after_a_prefix_hit(gpt2):
    story = "The keeper climbed the stairs, trimmed the wick, and wrote in her log. "
    prompts = ["Hi", "中文 and 😀", story, story * 17]
    params = SamplingParams(add_bos=True)
    cold, warm = gpt2.score(prompts, params), gpt2.score(prompts, params)
    assert ["".join(score.texts[1:]) for score in cold] == prompts
    expected = scores(GPT2, [list(score.tokens) for score in cold], "float32")
    for batch in (cold, warm):
        assert [each for score in batch for each in score.logprobs[1:]] == pytest.approx(expected, abs=TOLERANCE)


def test_a_bad_word_is_not_spelt_in_other_tokens_and_a_line_end_inside_a_token_stops(gpt2):
    prompt = "New York, New York, New York, New"
    assert "York" in gpt2.generate(prompt, SamplingParams(max_tokens=8))[0].text
    assert "York" not in gpt2.generate(prompt, SamplingParams(max_tokens=8, bad_words=["York"]))[0].text
    (both,) = gpt2.tokenize("\n\n")
    for control in ("stop_on_eol", "stop_on_double_eol"):
        (result,) = gpt2.generate("A", SamplingParams(logit_bias={both: 100}, **{control: True}))
        assert (result.text, result.tokens) == ("", (both,))


def test_a_hundred_seeds_give_a_hundred_valid_objects():
    layout = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
    params = [SamplingParams(seed=seed, temperature=1, max_tokens=300, response_format=layout) for seed in range(100)]
    with LLM(SMOL, engine="native", threads=1) as llm:
        results = llm.generate([[{"role": "user", "content": "Invent a person with pets, as JSON."}]] * 100, params)
    for result in results:
        jsonschema.validate(json.loads(result.text), PERSON)
    assert len({result.text for result in results}) > 50


@pytest.mark.parametrize(("streams", "sky"), [(False, "snowing"), (True, "sunny")], ids=["whole", "streamed"])
def test_the_official_clients_complete_a_round_trip(server, streams, sky):
    """Left free, a model this small repeats its call. So it reports in a schema, and must pick what it was told."""
    shared, report = {"model": SMOL, "max_tokens": 80}, record(weather={"enum": ["raining", "snowing", "sunny"]})
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:

        def chat(messages, **fields):
            if not streams:
                return client.chat.completions.create(messages=messages, **shared, **fields).choices[0].message
            with client.chat.completions.stream(messages=messages, **shared, **fields) as stream:
                return stream.get_final_completion().choices[0].message

        strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
        message = chat([QUESTION], tools=[strict], tool_choice="required", parallel_tool_calls=False)
        (call,) = message.tool_calls
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": f"It is {sky} in Oslo."}
        layout = {"type": "json_schema", "json_schema": {"name": "report", "schema": report}}
        assert json.loads(chat([QUESTION, message, result], response_format=layout).content) == {"weather": sky}
    with anthropic.Anthropic(base_url=server.url, api_key="none") as claude:

        def say(messages, **fields):
            if not streams:
                return claude.messages.create(messages=messages, **shared, **fields).content
            with claude.messages.stream(messages=messages, **shared, **fields) as stream:
                return stream.get_final_message().content

        tools = [{"name": "weather", "description": "Now.", "input_schema": CITY}]
        (use,) = say([QUESTION], tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True})
        assert use.input == {"city": "Oslo"}
        answered = [{"type": "tool_result", "tool_use_id": use.id, "content": result["content"]}]
        turns = [QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": answered}]
        (answer,) = say(turns, output_config={"format": {"type": "json_schema", "schema": report}})
        assert json.loads(answer.text) == {"weather": sky}
