"""Beam search, beside that of `transformers`."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from infercore import LLM, SamplingParams
from tests.support.cluster import Cluster
from tests.support.families import CASES, save_random
from tests.support.processes import serving
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

EXACT = {"dtype": "float32", "threads": 1, "device": "cpu"}
PROMPTS = [[256, 40], [256, *range(60, 100)]]
ENDS = [257, 11, 23, 42]  # enough that a random model's beams end at unlike lengths


def searched(network, prompt, params, ends):
    """Return each answer's tokens without its end, and its score."""
    network.generation_config = GenerationConfig(
        num_beams=params.beam_width,
        num_return_sequences=params.n,
        length_penalty=params.length_penalty,
        max_new_tokens=params.max_tokens,
        min_new_tokens=params.min_tokens,
        eos_token_id=ends,
        pad_token_id=ends[0],
        output_scores=True,
        return_dict_in_generate=True,
    )
    with torch.inference_mode():
        found = network.generate(ids := torch.tensor([prompt]), attention_mask=torch.ones_like(ids))
    answers = [tuple(token for token in row[len(prompt) :] if token not in ends) for row in found.sequences.tolist()]
    return answers, found.sequences_scores.tolist()


def beams(result):
    return [choice.tokens for choice in result.choices]


def all_of(width, **controls):
    return SamplingParams(**{"beam_width": width, "n": width, "max_tokens": 30, "stop_token_ids": ENDS} | controls)


@pytest.mark.parametrize(
    ("case", "engine"),
    [
        ("llama tied", "native"),
        ("llama tied", "onnx"),
        ("mistral window", "native"),
        ("qwen3_5_text plain", "native"),
        ("qwen3_5_text plain", "torch"),
    ],
)
def test_searches_that_share_their_steps_each_give_its_sequences(tmp_path, case, engine):
    network = save_random(tmp_path, CASES[case])
    controls = [all_of(2), all_of(4, length_penalty=0), all_of(5, length_penalty=2, min_tokens=6), all_of(16, n=3)]
    prompts, params = zip(*((prompt, each) for prompt in PROMPTS for each in controls), strict=True)
    expected = [searched(network, *each, ENDS)[0] for each in zip(prompts, params, strict=True)]
    assert len({len(answer) for answers in expected for answer in answers}) > 2
    with LLM(tmp_path, engine=engine, max_sequences=32, **EXACT) as llm:
        assert [*map(beams, llm.generate(prompts, params))] == expected


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_gives_its_sequences(model):
    network, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(model),
    )
    prompts = [tokenizer.encode(text) for text in ("The capital of France is", "def add(a, b):")]
    ends = [tokenizer.eos_token_id, *tokenizer.encode(".")]
    params = all_of(4, max_tokens=16, stop_token_ids=ends)
    with LLM(model, **EXACT) as llm:
        assert [*map(beams, llm.generate(prompts, params))] == [searched(network, p, params, ends)[0] for p in prompts]


def test_a_cluster_gives_them_and_so_does_a_stage_with_room_for_one_beam(tmp_path):
    expected, _ = searched(save_random(tmp_path, CASES["llama tied"]), PROMPTS[1], params := all_of(4), ENDS)
    with LLM(tmp_path, max_sequences=1, **EXACT) as llm:
        assert beams(llm.generate(PROMPTS[1], params)[0]) == expected
        assert beams(llm.generate(PROMPTS[1], replace(params, temperature=2, top_k=1))[0]) == expected
    with Cluster() as cluster:
        node = cluster.node("a", "--engine", "onnx", "--threads", 1)
        with LLM(tmp_path, peers=[node.address], split=[2, 2], **EXACT) as llm:
            assert beams(llm.generate(PROMPTS[1], params)[0]) == expected


def test_megatrons_route_has_its_scores_and_a_completion_its_best_sequence(tmp_path):
    network, params = save_random(tmp_path, CASES["llama tied"]), all_of(3, length_penalty=0.5)
    answers, scores = searched(network, [256, 64], params, ENDS[:2])
    shared = {"beam_width": 3, "length_penalty": 0.5}
    with serving(tmp_path, "--dtype", "float32", "--threads", 1) as server:
        body = {"prompts": ["a"], "tokens_to_generate": 30, "stop_token": ENDS[1], **shared}
        reply = server.http.put("/api", json=body).json()
        assert reply["scores"] == pytest.approx(scores, abs=TOLERANCE)
        assert [len(each) - 2 for each in reply["segments"]] == [*map(len, answers)]
        body = {"prompt": "a", "max_tokens": 30, "stop_token_ids": ENDS[:2], **shared}
        assert "a" + server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == reply["text"][0]
