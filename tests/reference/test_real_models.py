from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer

from infercore import LLM, SamplingParams
from tests.support.processes import serving
from tests.support.reference import assert_matches, assert_scores_match, greedy, scores

pytestmark = pytest.mark.slow

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
SPLITS = {SMOL: {2: [15, 15], 3: [7, 22, 1]}, GPT2: {2: [3, 3], 3: [1, 3, 2]}}
PARAMS = SamplingParams(max_tokens=24, temperature=0, logprobs=0, ignore_eos=True)
STORY = "The lighthouse keeper climbed the stairs each night, trimmed the wick, and wrote the weather in her log. "
PROMPTS = [
    "Once upon a time",
    "def fibonacci(n):",
    "Hello",
    "Ünïcödé, 中文 and 😀 in a prompt:",
    STORY + "One morning,",
    STORY + "Her brother",
    " ".join(f"Entry {day}: {STORY}" for day in range(20)),  # several chunks, and past the cache's first capacity
]


@pytest.fixture(scope="module", params=[SMOL, GPT2])
def model(request):
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    return SimpleNamespace(
        id=request.param, prompts=prompts, expected=greedy(request.param, prompts, PARAMS.max_tokens)
    )


@pytest.fixture(params=["native", "onnx", "torch"])
def engine(request):
    return request.param


def assert_a_batch_matches_cold_and_after_a_prefix_hit(llm, model):
    cold, warm = llm.generate(PROMPTS, PARAMS), llm.generate(PROMPTS, PARAMS)
    for result, expected in zip(cold + warm, model.expected * 2, strict=True):
        assert_matches(result, expected)
    assert 16 < cold[5].usage.cached_tokens < len(model.prompts[5]) - 1
    assert warm[-1].usage.cached_tokens == len(model.prompts[-1]) - 1


def test_the_whole_model_matches_transformers_in_a_batch_and_one_prompt_at_a_time(model, engine):
    with LLM(model.id, engine=engine, threads=1, device="cpu", dtype="float32") as llm:
        assert_a_batch_matches_cold_and_after_a_prefix_hit(llm, model)
        for text, prompt, expected in zip(PROMPTS, model.prompts, model.expected, strict=True):
            (result,) = llm.generate(text, replace(PARAMS, prompt_logprobs=0))
            assert (list(result.prompt_tokens), result.usage.cached_tokens) == (prompt, 0)
            assert_matches(result, expected)
            assert_scores_match(result, expected)


@pytest.mark.parametrize("stages", [2, 3])
def test_a_split_model_matches_transformers_in_a_batch(model, engine, stages):
    with LLM(model.id, engine=engine, threads=1, device="cpu", dtype="float32", split=SPLITS[model.id][stages]) as llm:
        assert_a_batch_matches_cold_and_after_a_prefix_hit(llm, model)


@pytest.mark.parametrize("engines", [["onnx", "torch"], ["torch", "onnx"]], ids=" then ".join)
def test_a_pipeline_of_unlike_engines_matches_transformers(model, engines):
    with LLM(model.id, engine=engines, device="cpu", dtype="float32", split=SPLITS[model.id][2], threads=1) as llm:
        results = llm.generate(PROMPTS[:6], PARAMS)
    for result, expected in zip(results, model.expected[:6], strict=True):
        assert_matches(result, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_torch_in_16_bits_errs_no_more_than_about_as_much_as_transformers(model, dtype):
    """Over the prompts and our own greedy answers, so that both prefill and decoding count."""
    with LLM(model.id, engine="torch", device="cpu", dtype=dtype) as llm:
        results = llm.generate(PROMPTS[:6], replace(PARAMS, prompt_logprobs=0))
    ours = np.array([score.logprob for result in results for score in result.prompt_logprobs + result.logprobs])
    texts = [[*result.prompt_tokens, *result.tokens] for result in results]
    exact, theirs = scores(model.id, texts, "float32"), scores(model.id, texts, dtype)
    assert 0 < np.abs(ours - exact).mean() < 1.1 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize(("quantize", "bound"), [("int8", 0.15), ("int4", 0.8)])
def test_quantised_log_probabilities_stay_within_the_stated_bound(model, engine, quantize, bound):
    with LLM(model.id, engine=engine, threads=1, device="cpu", quantize=quantize) as llm:
        results = llm.generate(PROMPTS[:5], SamplingParams(max_tokens=0, prompt_logprobs=0))
    actual = [score.logprob for result in results for score in result.prompt_logprobs]
    exact = [score for expected in model.expected[:5] for score in expected[2]]
    assert np.abs(np.subtract(actual, exact)).mean() < bound


def test_the_openai_client_chats_with_a_real_model(engine):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with (
        serving("--model", SMOL, "--engine", engine, "--threads", 1) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        whole = client.chat.completions.create(model=SMOL, messages=messages)
        chunks = list(client.chat.completions.create(model=SMOL, messages=messages, stream=True))
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert whole.usage.prompt_tokens == len(prompt)
    for text, choice in ((whole.choices[0].message.content, whole.choices[0]), (streamed, chunks[-1].choices[0])):
        assert "Paris" in text
        assert "<|im_end|>" not in text
        assert choice.finish_reason == "stop"
