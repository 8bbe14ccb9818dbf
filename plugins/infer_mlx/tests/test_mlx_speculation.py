"""Drafts change no token, with every kind of cache."""

from dataclasses import replace

import pytest

from infercore import LLM, SamplingParams
from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from infercore_mlx import engine
from infercore_mlx.cache import BLOCK_SIZE
from tests.support.checkpoints import write_checkpoint
from tests.support.families import CASES, save_random

pytestmark = pytest.mark.slow

# With only two tokens to choose from, an answer often repeats itself and often does not.
SEEDED = SamplingParams(
    max_tokens=BLOCK_SIZE, temperature=3, seed=1, logprobs=2, ignore_eos=True, logit_bias={20: 100, 21: 95}
)
PENALISED = replace(SEEDED, seed=2, presence_penalty=1, frequency_penalty=0.01)
GREEDY = replace(SEEDED, temperature=0, logit_bias={20: 100, 21: 100}, frequency_penalty=0.05)


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    monkeypatch.setattr(engine, "_DRAFT_COSTS", dict.fromkeys(engine._DRAFT_COSTS, 0.03))


def check(model, prompts, params, **options):
    options = {"engine": "mlx", "dtype": "float32", "max_context": 512} | options
    with LLM(model, **options, speculate=False) as plain, LLM(model, **options) as eager:
        expected, results = plain.generate(prompts, params), eager.generate(prompts, params)
        status = eager._llm.status()
    for result, wanted in zip(results, expected, strict=True):
        assert result.tokens == wanted.tokens
        scores = [[each.logprob for each in one.logprobs] for one in (result, wanted)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]


@pytest.mark.parametrize("options", [{}, {"split": [1, 3]}, {"quantize": "int4"}], ids=str)
def test_a_batch_that_is_seeded_penalised_and_greedy(tiny_llama, options):
    check(tiny_llama, [[first, *[20] * 12] for first in range(3)], [SEEDED, PENALISED, GREEDY], **options)


@pytest.mark.parametrize("options", [{}, {"split": [2, 2]}], ids=str)
@pytest.mark.parametrize("kind", ["gemma3_text scaled", "qwen3_5 text", "qwen3_5_moe fused"])
def test_windows_and_recurrent_state_go_back_after_a_wrong_draft(tmp_path, kind, options):
    """The answers go on until a window has freed its first block."""
    save_random(tmp_path, CASES[kind])
    check(tmp_path, [[*range(first, first + 50), *[20] * 12] for first in (30, 90)], [SEEDED, PENALISED], **options)


def test_a_draft_model_on_the_same_engine_changes_no_token(tmp_path):
    small, large = (write_checkpoint(tmp_path / str(layers), num_hidden_layers=layers) for layers in (1, 12))
    params, options = replace(SEEDED, logit_bias={}, max_tokens=40), {"engine": "mlx", "dtype": "float32"}
    with LLM(large, **options, speculate=False) as plain, LLM(large, **options, draft_model=small) as eager:
        assert eager.generate("Hello", params)[0].tokens == plain.generate("Hello", params)[0].tokens
        status = eager._llm.status()
    assert 0 < status["accepted_tokens"] < status["drafted_tokens"]


def test_it_says_that_it_runs_ahead_and_that_each_chosen_expert_costs(tmp_path):
    save_random(tmp_path, CASES["qwen3_5_moe fused"])
    factory = EngineFactory(tmp_path, engine="mlx")
    with rigged(factory, factory.whole) as rig:
        assert (rig.stage.capabilities.runs_ahead, rig.stage.capabilities.draft_cost) == (True, 2 * 0.03)
