"""What is the torch engine's own in shared KV layers, layer inputs, latent attention and packed experts."""

from dataclasses import replace

import pytest

from infercore import LLM, SamplingParams
from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from infercore_torch.arena import Arena
from infercore_torch.paged.passes import Passes
from tests.support.families import CASES, save_random
from tests.support.paged import paged_options
from tests.support.quantized import quantize

pytestmark = pytest.mark.slow

SMALL = {"dtype": "float32", "threads": 1, "max_context": 64, "max_sequences": 1}
PLAIN = SMALL | {"engine": "torch", "device": "cpu"}
EXACT = PLAIN | {"quantize": "none"}
PARAMS = SamplingParams(max_tokens=4, temperature=1, seed=1, logprobs=0, ignore_eos=True)
TEXT = list(range(10, 50))


@pytest.fixture(params=["plain", "paged"])
def options(request):
    return PLAIN if request.param == "plain" else SMALL | paged_options()


@pytest.fixture
def saved(tmp_path):
    def save(case):
        save_random(tmp_path / "model", CASES[case])
        return tmp_path / "model"

    return save


def answer(model, prompt=TEXT, params=PARAMS, **options):
    with LLM(model, **options) as llm:
        return llm.generate(prompt, params)[0]


def assert_same(result, expected):
    assert result.tokens == expected.tokens
    scores = [each.logprob for each in expected.logprobs]
    assert [each.logprob for each in result.logprobs] == pytest.approx(scores, abs=1e-4)


def test_a_pass_that_runs_ahead_reads_the_layer_inputs_of_its_own_tokens(saved, monkeypatch):
    starts, run, model = [], Passes.run, saved("gemma4 small")
    monkeypatch.setattr(Passes, "run", lambda self, rows, *rest: starts.append(rows[0].start) or run(self, rows, *rest))
    assert_same(answer(model, [1, 2, 3], **SMALL | paged_options()), answer(model, [1, 2, 3], **EXACT))
    assert starts == [0, 3, 4, 5, 6]  # the last was never asked for, and none ran twice


@pytest.mark.parametrize("case", ["gemma4 small", "glm4_moe_lite plain"])
def test_a_prefix_comes_back_from_disk(saved, tmp_path, options, case):
    model, options = saved(case), options | {"max_context": 560, "prefix_cache_dir": tmp_path / "prefixes"}
    cold, warm = (answer(model, TEXT * 13, **options) for _ in range(2))
    assert (cold.usage.cached_tokens, warm.usage.cached_tokens >= 512) == (0, True)
    assert_same(warm, cold)


@pytest.mark.parametrize(("case", "stored_as"), [("gpt_oss yarn", "mxfp4"), ("glm4_moe_lite plain", "gptq")])
def test_quantised_safetensors_give_the_answer_of_their_floats_and_take_what_was_estimated(
    saved, options, monkeypatch, case, stored_as
):
    twin, _ = quantize(model := saved(case), stored_as)
    assert_same(answer(model, **options), answer(twin, **EXACT))
    held, empty = [], Arena.empty
    monkeypatch.setattr(Arena, "empty", lambda *arguments: held.append(empty(*arguments)) or held[-1])
    factory = EngineFactory(model, **options)
    with rigged(factory, factory.whole) as rig:
        costs, precision = rig.stage.engine.costs(), rig.stage.capabilities.precision
    estimate = sum(each.weight_bytes for each in costs.layers) + costs.first_bytes + costs.head_bytes
    assert sum(each.nbytes for each in held if each.ndim == 2) == estimate
    kept = "MXFP4 with " if stored_as == "mxfp4" else "Q4_0 with " * ("registry" in options)
    assert precision == f"{kept}float32"


@pytest.mark.parametrize("case", ["gemma4 small", "gpt_oss yarn", "deepseek_v3 yarn"])
def test_the_triton_kernels_give_the_plain_answer(saved, kernel_device, case):
    model, params = saved(case), replace(PARAMS, max_tokens=2)
    kernels = {"device": kernel_device, "engine_options": {"kernels": "triton"}}
    assert_same(answer(model, [5], params, **EXACT | kernels), answer(model, [5], params, **EXACT))
