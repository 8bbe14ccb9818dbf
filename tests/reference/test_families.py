"""Each option of each family, on a tiny checkpoint that `transformers` saves."""

import json
import re
from dataclasses import replace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from infercore import LLM, EngineError, ModelError, SamplingParams
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore.plugins import Registry
from infercore.testing.rig import rigged
from infercore_torch.layers.mlp import Mlp
from tests.support.checkpoints import edit_json
from tests.support.cluster import Cluster, complete
from tests.support.encoders import ENCODERS
from tests.support.engines import registry_of
from tests.support.families import CASES, ENGINES, FAMILIES, save_random, table
from tests.support.paged import paged_registry
from tests.support.reference import TOLERANCE, assert_matches, assert_scores_match, greedy

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
TEXT = list(range(10, 110))  # past every window and every original context
EXACT = {"dtype": "float32", "device": "cpu", "threads": 1, "max_context": 128, "max_sequences": 2}
PARAMS = SamplingParams(max_tokens=8, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
UNUSUAL = ["gemma3_text scaled", "codegen partial", "qwen3_moe renormalised", "qwen3_5_moe fused"]


def engines(case):
    names = FAMILIES[CASES[case]["model_type"]].engines
    return [*({"engine": name} for name in names), {"engine": "torch", "registry": paged_registry()}]


def logits_of(folder, options, cuts):
    """Through stages that end at `cuts`: two chunks of a prompt, and then position by position."""
    factory = EngineFactory(folder, **EXACT | options)
    pieces = [TEXT[start:end] for start, end in pairwise([0, 40, *range(94, 101)])]
    for start, end in pairwise([0, *cuts]):
        with rigged(factory, replace(factory.whole, start_layer=start, end_layer=end - 1)) as rig:
            pieces = [rig.infer("a", piece) for piece in pieces]
    return np.concatenate(pieces)


@pytest.mark.parametrize("case", [case for case in CASES if case != "gemma4 small"])
def test_every_engine_gives_the_logits_of_transformers_whole_and_split(tmp_path, case):
    with torch.inference_mode():
        expected = save_random(tmp_path, CASES[case])(torch.tensor([TEXT])).logits[0].numpy()
    for options in engines(case):
        for cuts in ([4], [1, 3, 4]):
            assert np.abs(logits_of(tmp_path, options, cuts) - expected).max() < TOLERANCE, (options, cuts)


def test_so_do_they_where_later_stages_read_the_tokens_and_share_caches(tmp_path):
    with torch.inference_mode():
        expected = save_random(tmp_path, CASES["gemma4 small"])(torch.tensor([TEXT])).logits[0].numpy()
    (answer,) = greedy(tmp_path, [TEXT], PARAMS.max_tokens)
    for options in engines("gemma4 small"):
        assert np.abs(logits_of(tmp_path, options, [6]) - expected).max() < TOLERANCE, options
        with LLM(tmp_path, split=[1, 1, 4], **EXACT | options) as llm:
            (result,) = llm.generate(TEXT, PARAMS)
        assert_matches(result, answer)
        assert_scores_match(result, answer)
    with pytest.raises(EngineError, match="also reads the token ids"):
        logits_of(tmp_path, {"engine": "native"}, [2, 6])
    with pytest.raises(EngineError, match="layers 2 to 5 must be in one stage"):
        logits_of(tmp_path, {"engine": "native"}, [3, 6])


@pytest.mark.parametrize("case", [*UNUSUAL, "gpt2 plain", "gemma4 moe", "gpt_oss yarn", "deepseek_v3 yarn"])
def test_a_batch_of_unlike_lengths_gives_the_answers_of_transformers(tmp_path, case):
    save_random(tmp_path, CASES[case])
    expected = greedy(tmp_path, prompts := [TEXT, [7]], PARAMS.max_tokens)
    for options in engines(case):
        with LLM(tmp_path, **EXACT | options) as llm:
            for result, own in zip(llm.generate(prompts, PARAMS), expected, strict=True):
                assert_matches(result, own)
                assert_scores_match(result, own)


@pytest.mark.parametrize("case", [*UNUSUAL[:-1], "qwen3_5 text", "gemma4 moe", "gpt_oss yarn", "glm4_moe_lite plain"])
def test_lower_precisions_stay_near_float32(tmp_path, case):
    save_random(tmp_path, CASES[case])
    exact = logits_of(tmp_path, {"engine": "native"}, [4])
    for engine in FAMILIES[CASES[case]["model_type"]].engines:
        for precision in [{"quantize": "int8"}] + [{"dtype": "float16"}] * (engine in ("torch", "mlx")):
            errors = np.abs(logits_of(tmp_path, {"engine": engine, **precision}, [4]) - exact).mean(1)
            assert 0 < np.median(errors) < 0.1 * exact.std(), (engine, precision)  # a near-tie of experts may flip


def test_a_hybrid_moe_at_lower_precisions_errs_as_transformers_does_with_the_same_rounding(tmp_path, monkeypatch):
    """No fixed bound suits this one, since a flipped expert stays in the recurrent state of every later position."""
    network = save_random(tmp_path, CASES["qwen3_5_moe fused"])
    network.set_experts_implementation("eager")
    linear = torch.nn.functional.linear

    def rounded(values):
        scales = values.abs().amax(-1, keepdim=True) / 127  # a row here is about one group
        return (values / scales).round() * scales

    with torch.inference_mode(), monkeypatch.context() as patch:
        exact = network(torch.tensor([TEXT])).logits[0].numpy()
        patch.setattr(torch.nn.functional, "linear", lambda x, weight, bias=None: linear(rounded(x), rounded(weight)))
        theirs = np.median(np.abs(network(torch.tensor([TEXT])).logits[0].numpy() - exact).mean(1))
    for engine in FAMILIES["qwen3_5_moe"].engines:
        bounds = [({"quantize": "int8"}, 1.1 * theirs), ({"dtype": "float16"}, 0.1 * exact.std())]
        for precision, bound in bounds[: 1 if engine == "native" else 2]:
            errors = np.abs(logits_of(tmp_path, {"engine": engine, **precision}, [4]) - exact).mean(1)
            assert 0 < np.median(errors) < bound, (engine, precision)


def test_the_triton_kernels_run_every_feature(tmp_path):
    for case, kernels in [*((each, "experimental") for each in UNUSUAL), (UNUSUAL[-1], "triton")]:
        save_random(folder := tmp_path / kernels / case, CASES[case] | {"sliding_window": 3})
        results = []
        for options in ({}, {"kernels": kernels}):
            with LLM(folder, engine="torch", engine_options=options, **EXACT) as llm:
                results += llm.generate(TEXT[:4], replace(PARAMS, max_tokens=2))
        plain, fused = ([each.logprob for each in result.prompt_logprobs + result.logprobs] for result in results)
        assert fused == pytest.approx(plain, abs=TOLERANCE)


def test_only_the_chosen_experts_are_computed_and_planned_for(tmp_path, monkeypatch):
    save_random(tmp_path, CASES["qwen3_moe plain"])
    calls, run = [], Mlp.__call__
    monkeypatch.setattr(Mlp, "__call__", lambda self, x: calls.append(len(x)) or run(self, x))
    for engine in ENGINES:
        factory = EngineFactory(tmp_path, engine=engine, **EXACT)
        with rigged(factory, factory.whole) as rig:
            rig.infer("a", [1])
            assert rig.wait(factory.estimate()).idle_bytes == 4 * (12 - 3) * 3 * 64 * 32
    assert calls == [1] * 4 * 3


def test_a_node_is_sent_the_experts_of_its_layers(tmp_path):
    save_random(model := tmp_path / "model", CASES["mixtral window"])
    with LLM(model, engine="torch", **EXACT) as llm:
        expected = llm.generate(TEXT, replace(PARAMS, logprobs=None))[0].text
    with Cluster() as cluster:
        node = cluster.node("a", "--engine", "onnx", env={"INFERCORE_CACHE_DIR": str(tmp_path / "node")})
        head = cluster.head([node], "--model", model, "--engine", "onnx", "--dtype", "float32", "--split", "2,2")
        assert complete(head, {"prompt": TEXT, "max_tokens": 8, "ignore_eos": True}) == expected


@pytest.mark.parametrize(
    ("case", "older"),
    [
        (
            "llama yarn",
            {
                "rope_theta": 500.0,
                "rope_scaling": {"type": "yarn", "factor": 64, "original_max_position_embeddings": 32},
            },
        ),
        ("qwen2 window", {"rope_theta": 10_000.0, "rope_scaling": None}),
        ("qwen3_moe plain", {"num_experts": 12}),
        (
            "gemma3_text scaled",
            {
                "rope_theta": 5000,
                "rope_local_base_freq": 100,
                "sliding_window_pattern": 3,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
        (
            "phi3 partial longrope",
            {
                "rope_theta": 500,
                "partial_rotary_factor": 0.5,
                "rope_scaling": {"type": "su", "short_factor": [1 + i / 4 for i in range(8)], "long_factor": [9] * 8},
            },
        ),
    ],
)
def test_the_older_spelling_of_a_config_gives_the_same_spec(tmp_path, case, older):
    save_random(tmp_path, CASES[case])
    newer, config = Checkpoint(str(tmp_path)).spec, json.loads((path := tmp_path / "config.json").read_text())
    gone = ("rope_parameters", "layer_types", "num_local_experts", "dtype")
    path.write_text(json.dumps({name: value for name, value in config.items() if name not in gone} | older))
    assert Checkpoint(str(tmp_path)).spec == newer


def test_the_tutorials_engine_runs_what_it_can_and_is_refused_the_rest_by_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/numpy_engine/src")
    options = {"engine": "numpy", "registry": registry_of(*import_module("infercore_numpy").infercore_engines())}
    for case in ("llama yarn", "llama wide heads", "gpt2 unscaled", "qwen2 plain", "phi3 partial longrope"):
        with torch.inference_mode():
            expected = save_random(tmp_path / case, CASES[case])(torch.tensor([TEXT])).logits[0].numpy()
        assert np.abs(logits_of(tmp_path / case, options, [2, 4]) - expected).max() < TOLERANCE
    save_random(tmp_path, CASES["mixtral window"])
    with pytest.raises(ModelError, match="needs experts, local_layers, which the numpy engine lacks"):
        LLM(tmp_path, **options)


def test_the_family_that_the_docs_add_runs_on_every_engine(tmp_path):
    page = (ROOT / "docs/hooks.md").read_text("utf-8")
    exec(re.search(r"## A model family.*?```python\n(.*?)```", page, re.DOTALL)[1], vars(plugin := ModuleType("mine")))
    (registry := Registry.installed()).register(plugin)
    granite = {"model_type": "granite", "attention_multiplier": 0.05}  # a Llama but for that
    with torch.inference_mode():
        expected = save_random(tmp_path, CASES["llama tied"] | granite)(torch.tensor([TEXT])).logits[0].numpy()
    edit_json(tmp_path / "config.json", model_type="my_llama")
    tensors = {name: tensor for path in tmp_path.glob("*.safetensors") for name, tensor in load_file(path).items()}
    names = {
        name.replace("input_layernorm", "norm_1").replace("post_attention_layernorm", "norm_2"): name
        for name in tensors
    }
    save_file({new: tensors[old] for new, old in names.items()}, tmp_path / "model.safetensors")
    for engine in ENGINES:
        assert (
            np.abs(logits_of(tmp_path, {"engine": engine, "registry": registry}, [2, 4]) - expected).max() < TOLERANCE
        )


def test_the_docs_list_the_families_that_are_tested():
    assert table() in (ROOT / "docs/models.md").read_text("utf-8")
    assert ", ".join(f"`{each}`" for each in ENCODERS) in (ROOT / "docs/embeddings.md").read_text("utf-8")
    assert {case["model_type"] for case in CASES.values()} | {*ENCODERS} == {
        each.model_type for each in registry_of().families
    }
