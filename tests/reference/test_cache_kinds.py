"""Caches that cannot be cut anywhere, through all that the scheduler does to one. `transformers` scores each answer."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from infercore import AsyncLLM, SamplingParams
from infercore.llm import local
from tests.support.cluster import Cluster
from tests.support.engines import until
from tests.support.families import CASES, FAMILIES, save_random
from tests.support.paged import paged_options
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

KINDS = [
    "qwen3_5 text",
    "qwen3_5_moe fused",
    "gemma3_text scaled",
    "smollm3 window",
    "gemma4 small",
    "deepseek_v3 yarn",
]
OTHER_LAYERS = ["gemma4 moe", "gpt_oss yarn", "glm4_moe_lite plain", "mistral3 ministral", "phi3 long context"]
EXACT = {"dtype": "float32", "device": "cpu", "threads": 1, "max_context": 512, "max_sequences": 4}
SAMPLED = SamplingParams(max_tokens=12, temperature=1, seed=1, logprobs=0, ignore_eos=True)


def on(*wanted, kinds=KINDS):
    cases = [
        (kind, engine)
        for kind in kinds
        for engine in (*FAMILIES[CASES[kind]["model_type"]].engines, "paged")
        if engine in (wanted or [engine])
    ]
    return pytest.mark.parametrize(("model", "engine"), cases, indirect=["model"], scope="module")


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return SimpleNamespace(folder=folder, network=save_random(folder, CASES[request.param]))


def loaded(model, engine, first=None, **options):
    """With `first`, that many layers are a stage of their own."""
    if first:
        options["split"] = [first, model.network.config.get_text_config().num_hidden_layers - first]
    chosen = paged_options() if engine == "paged" else {"engine": engine}
    return AsyncLLM(model.folder, **EXACT | chosen | options)


def text(length, seed):
    return np.random.default_rng(seed).integers(10, 250, length).tolist()


def check(model, results):
    for result in results:
        with torch.inference_mode():  # what follows the answer has `transformers` use LongRoPE's long factors too
            logits = model.network(torch.tensor([[*result.prompt_tokens, *result.tokens, *[0] * 32]])).logits[0]
        rows = logits[len(result.prompt_tokens) - 1 :][: len(result.tokens)].log_softmax(-1)
        expected = [float(row[token]) for row, token in zip(rows, result.tokens, strict=True)]
        assert [each.logprob for each in result.logprobs] == pytest.approx(expected, abs=TOLERANCE)


@on(kinds=KINDS + OTHER_LAYERS)
async def test_a_batch_that_branches_in_the_middle_of_a_cached_prompt(model, engine):
    trunk = text(200, 0)
    async with loaded(model, engine, first=1) as llm:
        cold = await llm.generate([trunk, [7], text(70, 1)], SAMPLED)
        branches = [(await llm.generate(trunk[:130] + text(40, seed), SAMPLED))[0] for seed in (2, 3)]
        longer = [*trunk, *cold[0].tokens, *text(5, 4)]
        warm = await llm.generate([trunk, longer, trunk[:130] + text(9, 5)], SAMPLED)
    check(model, cold + branches + warm)
    assert branches[1].usage.cached_tokens == warm[2].usage.cached_tokens == 130
    assert min(each.usage.cached_tokens for each in warm[:2]) >= 199


@on()
async def test_answers_that_are_preempted(model, engine, monkeypatch):
    limits_of = local.limits_of
    monkeypatch.setattr(local, "limits_of", lambda *given: replace(limits_of(*given), kv_tokens=256))
    async with loaded(model, engine, max_context=200) as llm:
        results = await llm.generate([text(40, seed) for seed in range(3)], replace(SAMPLED, max_tokens=90))
        assert llm.status()["preemptions"]
    check(model, results)


@on("native", "onnx", "paged")
@pytest.mark.parametrize(("penalty", "first"), [(0, None), (1, 2)])
async def test_drafts_that_are_accepted_and_rejected(model, engine, penalty, first):
    """With only two tokens to choose from, the answer often repeats itself and often does not."""
    params = replace(SAMPLED, max_tokens=300, temperature=3, logit_bias={20: 100, 21: 95}, presence_penalty=penalty)
    prompt = [*text(30, 0), 21, *[20] * 12]  # a long match, which even an engine that runs ahead is sent drafts for
    async with loaded(model, engine, speculate=False) as plain, loaded(model, engine, first) as eager:
        (expected,), (result,) = await plain.generate(prompt, params), await eager.generate(prompt, params)
        status = eager.status()
    assert result.tokens == expected.tokens
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]
    check(model, [result])


@pytest.mark.parametrize(
    ("model", "engine"),
    [(KINDS[0], "native"), (KINDS[1], "torch"), (KINDS[2], "onnx"), ("gemma4 small", "native")],
    indirect=["model"],
)
async def test_answers_through_the_death_of_a_node(model, engine):
    prompts, params = [text(100, 0) + text(30, seed) for seed in range(3)], replace(SAMPLED, max_tokens=300)
    with Cluster() as cluster:
        node = cluster.node("a", "--engine", engine, "--device", "cpu", "--threads", 1)
        async with loaded(model, "native", peers=[node.address], first=1) as llm:
            answering = asyncio.create_task(llm.generate(prompts, params))
            await until(lambda: llm.status()["stages"][0]["steps"] > 30)
            node.kill()
            results = await answering
            assert llm.status()["recoveries"] == 1
    check(model, results)
