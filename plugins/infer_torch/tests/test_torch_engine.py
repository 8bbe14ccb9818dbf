"""The engine as users reach it, on the device that `--device` names."""

import logging
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import infercore_torch
from infercore import LLM, ConfigError, EngineError, SamplingParams, Shard
from infercore.models import Checkpoint
from infercore.plugins import Registry
from infercore.plugins.choice import EngineRequirements, best_engine
from infercore_torch import devices, factory
from infercore_torch.decoder import Decoder
from infercore_torch.plain.engine import PlainEngine
from infercore_torch.precision import choose_precision
from tests.support.checkpoints import LLAMA, VOCABULARY, edit_json, write_checkpoint
from tests.support.engines import engine_config, registry_of
from tests.support.processes import error_of, infercore

GREEDY = SamplingParams(max_tokens=24, ignore_eos=True)
PROMPTS = [f"{index} words " * (1 + index * 7) for index in range(8)]


@pytest.fixture
def load(device):
    defaults = {"engine": "torch", "device": device, "quantize": "none", "dtype": "float32", "threads": 1}
    return lambda model, **options: LLM(model, **defaults | options)


@pytest.fixture
def config(tiny_llama, tmp_path):
    return lambda **settings: engine_config(tiny_llama, tmp_path, **settings)


def tokens(llm, prompts, params=GREEDY):
    return [result.tokens for result in llm.generate(prompts, params)]


def scores(llm):
    (result,) = llm.generate(PROMPTS[2], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([score.logprob for score in result.prompt_logprobs])


@pytest.mark.slow
@pytest.mark.parametrize("params", [GREEDY, SamplingParams(max_tokens=24, seed=3, top_p=0.9, ignore_eos=True)])
@pytest.mark.parametrize("options", [{}, {"split": [1, 2, 1]}, {"max_sequences": 3}], ids=str)
def test_neither_the_device_nor_the_placement_changes_the_answer(load, tiny_llama, options, params):
    with load(tiny_llama, device="cpu", max_sequences=1) as llm:
        expected = tokens(llm, PROMPTS, params)
    with load(tiny_llama, **options) as llm:
        assert tokens(llm, PROMPTS, params) == expected
        assert tokens(llm, PROMPTS[::-1], params) == expected[::-1]


def test_prompt_chunks_and_decoding_rows_share_one_pass(load, tiny_llama, monkeypatch):
    passes, run = [], Decoder.run

    def spy(self, residual, attend, wanted, inputs):
        passes.append((len(residual), len(residual if wanted is None else wanted)))
        return run(self, residual, attend, wanted, inputs)

    monkeypatch.setattr(Decoder, "run", spy)
    with load(tiny_llama, device="cpu") as llm:
        llm.generate([[1] * 6, [2] * 300], SamplingParams(max_tokens=3, ignore_eos=True))
    assert passes == [(256, 1), (51, 2), (2, 2), (1, 1)]


@pytest.mark.parametrize(
    ("dtype", "quantize", "bound"),
    [
        ("float16", "none", 0.01),
        ("bfloat16", "none", 0.05),
        ("float32", "int8", 0.1),
        ("bfloat16", "int8", 0.1),
        ("float16", "int4", 1.0),
        ("bfloat16", "int4", 1.0),
    ],
)
def test_a_lower_precision_stays_near_float32_whole_or_split(load, tiny_llama, dtype, quantize, bound):
    def at(**options):
        with load(tiny_llama, **options) as llm:
            return scores(llm)

    exact, whole = at(device="cpu"), at(dtype=dtype, quantize=quantize)
    assert 0 < np.abs(whole - exact).mean() < bound < exact.std()
    assert at(dtype=dtype, quantize=quantize, split=[3, 1]) == pytest.approx(whole, abs=1e-5)


def test_padding_ids_are_never_sampled(load, tmp_path):
    with load(write_checkpoint(tmp_path, vocab_size=1024)) as llm:
        for temperature in (0, 5):
            (sampled,) = tokens(llm, "hi", SamplingParams(max_tokens=100, temperature=temperature, ignore_eos=True))
            assert max(sampled) < VOCABULARY


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The bound is for Linux's allocator.")
@pytest.mark.parametrize(("quantize", "size"), [("none", 4), ("int8", 104 / 96), ("int4", 0.5625)])
def test_loading_and_running_take_little_more_than_the_shards_own_size(tmp_path, tiny_llama, quantize, size):
    shape = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 24}
    edit_json(tmp_path / "config.json", **LLAMA | shape)
    script = """
import sys
from infercore import LLM, SamplingParams
from infercore.bench.host import peak_memory
for model in sys.argv[2:]:
    with LLM(model, engine="torch", device="cpu", quantize=sys.argv[1], random_weights=True, threads=1) as llm:
        llm.generate([[1, 2, 3]], SamplingParams(max_tokens=2))
    print(peak_memory())
"""
    before, after = map(
        int, subprocess.check_output([sys.executable, "-c", script, quantize, tiny_llama, tmp_path]).split()
    )
    own = size * 24 * Checkpoint(str(tmp_path)).spec.layer_parameters
    assert 0.9 * own < after - before < own + 64 * 2**20


def test_running_out_of_memory_fails_that_request_only(load, tiny_llama, device, monkeypatch):
    with load(tiny_llama) as llm:
        expected = tokens(llm, PROMPTS[:2])
        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "run", lambda *_: torch.empty(2**48, device="cpu" if device == "mps" else device))
            with pytest.raises(EngineError, match=r"ran out.*--memory"):
                llm.generate(PROMPTS[3])
        assert tokens(llm, PROMPTS[:2]) == expected


def test_too_little_memory_is_refused_before_loading(load, tiny_llama):
    with pytest.raises(ConfigError, match=r"--memory allows 1\.0 MiB"):
        load(tiny_llama, memory="1MiB")


async def test_bad_ids_and_states_never_reach_the_device(config, device):
    first, second = factory.create_engine(config(device=device)), factory.create_engine(config(device=device))
    for ids in ([[VOCABULARY]], [[-1]]):
        with pytest.raises(EngineError, match="from 0 to 257"):
            await first.infer_tensor("a", Shard("m", 0, 1, 4), np.array(ids))
    with pytest.raises(EngineError, match=r"\(2, 64\), not \(2, 32\)"):
        await second.infer_tensor("a", Shard("m", 2, 3, 4), np.zeros((1, 2, 32)))
    await first.close()
    await second.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpu:1"}, "no device 'cpu:1'"),
        ({"device": "cpu:x"}, "no device 'cpu:x'"),
        ({"dtype": "float8"}, "float32, float16, bfloat16"),
        ({"engine_options": {"kernels": "fast"}}, "experimental or torch, not 'fast'"),
        ({"device": "cpu", "engine_options": {"graphs": "on"}}, "needs a CUDA device"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(load, tiny_llama, options, message):
    with pytest.raises(ConfigError, match=message):
        load(tiny_llama, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("kernel_device")
def test_the_triton_kernels_need_a_gpu_or_their_interpreter(tiny_llama):
    options = ["--model", tiny_llama, "--engine", "torch", "--device", "cpu", "--engine-option", "kernels=triton"]
    assert "TRITON_INTERPRET=1" in error_of(infercore("run", "hi", *options, env={"TRITON_INTERPRET": "0"}))


def test_a_gpu_without_triton_takes_the_plain_path_unless_it_needs_packed_kernels(config, monkeypatch, caplog):
    monkeypatch.setattr(devices, "resolve", lambda _: torch.device("cuda", 0))
    monkeypatch.setitem(sys.modules, "triton", None)
    with caplog.at_level(logging.WARNING):
        assert isinstance(factory.create_engine(config(dtype="float16")), PlainEngine)
    assert "plain path" in caplog.text
    with pytest.raises(EngineError, match="Triton kernels cannot run on cuda:0"):
        factory.create_engine(config(dtype="float16", quantize="int4"))
    with pytest.raises(ConfigError, match="int8 needs the Triton kernels"):
        factory.create_engine(config(dtype="float16", quantize="int8", options={"kernels": "torch"}))


@pytest.mark.parametrize(
    ("kind", "capability", "quantize", "expected"),
    [
        ("cpu", "AVX2", None, "int8 with float32"),
        ("cpu", "SVE256", None, "int8 with bfloat16"),
        ("cpu", "AVX2", "int4", "int4 with bfloat16"),
        ("cpu", None, "none", "float32"),
        ("mps", None, None, "bfloat16"),
        ("cuda", (9, 0), "int4", "int4 with bfloat16"),
        ("cuda", (7, 5), None, "float16"),
    ],
)
def test_the_default_precision_suits_the_device(monkeypatch, kind, capability, quantize, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert choose_precision(torch.device(kind), None, quantize, "bfloat16").name == expected


@pytest.mark.parametrize(
    ("capability", "stored", "asked", "expected"),
    [
        ((7, 5), "bfloat16", None, "float32"),
        ((7, 5), "bfloat16", "float16", "float16"),
        ((8, 0), "bfloat16", None, "bfloat16"),
        ((8, 0), "float16", None, "bfloat16"),
    ],
)
def test_gemma_3_gets_float16_only_on_request(monkeypatch, tmp_path, capability, stored, asked, expected):
    monkeypatch.setattr(devices, "resolve", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(factory, "PlainEngine", lambda config, device, precision: precision)
    edit_json(write_checkpoint(tmp_path) / "config.json", model_type="gemma3_text", dtype=stored)
    config = engine_config(tmp_path, tmp_path, dtype=asked, quantize=None, options={"kernels": "torch"})
    assert factory.create_engine(config).name == expected


@pytest.mark.parametrize(
    ("has_gpu", "settings", "expected"),
    [
        (False, {}, "onnx"),
        (False, {"dtype": "bfloat16"}, "torch"),
        (True, {}, "torch"),
        (True, {"device": "cuda:0"}, "torch"),
        (True, {"device": "cpu"}, "onnx"),
    ],
)
def test_it_is_chosen_for_a_gpu_and_for_what_onnx_lacks(monkeypatch, has_gpu, settings, expected):
    monkeypatch.setattr(infercore_torch, "shutil", SimpleNamespace(which=lambda name: name))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    registry = registry_of(*map(Registry.installed().engine, ("onnx", "torch")))
    assert best_engine(registry, None, EngineRequirements(**settings)).name == expected
