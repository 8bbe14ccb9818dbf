"""What the conformance suite does not cover, on the best device that MLX has here."""

import json

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infercore import LLM, ConfigError, EngineError, Fork, ModelError, SamplerSettings, SamplingParams
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore.sampling import NumpySampler
from infercore.testing.rig import Piece, rigged
from infercore_mlx import devices, sampling
from infercore_mlx.cache import BLOCK_SIZE
from infercore_mlx.decoder import Decoder
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.cluster import Cluster, complete
from tests.support.steering import steered_samplers

WIDE = {"hidden_size": 128, "intermediate_size": 256, "attention_bias": True}
GREEDY = SamplingParams(max_tokens=8, ignore_eos=True)


def scores(model, **options):
    with LLM(model, **{"engine": "mlx", "dtype": "float32"} | options) as llm:
        (result,) = llm.generate("A text that is scored. " * 3, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([score.logprob for score in result.prompt_logprobs])


@pytest.fixture
def whole(tiny_llama):
    factory = EngineFactory(tiny_llama, engine="mlx", dtype="float32", max_context=600)
    with rigged(factory, factory.whole) as rig:
        yield rig


@pytest.fixture
def passes(monkeypatch):
    """The start of each row of each pass."""
    seen, run = [], Decoder.run

    def spy(self, rows, *arguments):
        seen.append([row.start for row in rows])
        return run(self, rows, *arguments)

    monkeypatch.setattr(Decoder, "run", spy)
    return seen


@pytest.mark.parametrize("penalty", [1, 1.5])
def test_rows_share_a_pass_and_each_step_is_queued_before_it_is_asked_for(tiny_llama, passes, penalty):
    params = [SamplingParams(max_tokens=3, seed=1, ignore_eos=True, repetition_penalty=each) for each in (1, penalty)]
    with LLM(tiny_llama, engine="mlx") as llm:
        llm.generate([[1] * 5, [2] * 9], params)
    assert passes == [[0, 0], [5, 9], [6, 10], [7, 11]]  # the last is the one run-ahead that was not needed


def test_a_queued_step_is_dropped_when_another_token_comes(whole, passes):
    (first,) = whole.answers(Piece("a", [1, 2, 3]))
    text = [1, 2, 3, first.token + 1]
    (answer,) = whole.answers(Piece("a", text, 3))
    assert passes == [[0], [3], [3], [4]]
    assert answer.logprobs == pytest.approx(whole.cold(text).logprobs, abs=1e-4)


def test_the_cache_grows_in_steps_and_gives_back_what_a_fork_leaves(whole):
    def capacity(name):
        return whole.stage.engine._decoder.caches.of(name)[0].arrays[0].shape[2]

    for length, start, expected in (
        (10, 0, BLOCK_SIZE),
        (BLOCK_SIZE - 1, 10, BLOCK_SIZE),
        (2 * BLOCK_SIZE + 5, BLOCK_SIZE - 1, 3 * BLOCK_SIZE),
    ):
        whole.step(Piece("a", [1] * length, start))
        assert capacity("a") == expected
    whole.step(Piece("b", [1] * 9, 8), forks=[Fork("a", "b", 8)], releases=["a"])
    assert capacity("b") == BLOCK_SIZE


def test_freed_buffers_do_not_pile_up(whole, monkeypatch):
    monkeypatch.setattr(devices, "_SPARE_BYTES", limit := 2**22)
    for end in range(100, 500, 100):
        whole.step(Piece("a", [1] * end, end - 100))
        mx.eval(mx.ones(limit + end * 2**12))
        assert mx.get_cache_memory() > 4 * limit
        whole.step(Piece("b", [1]))
        assert mx.get_cache_memory() <= limit


@pytest.mark.parametrize(("name", "expected"), [("metal", [2**33]), ("cpu", [])])
def test_memory_is_wired_on_metal(tiny_llama, monkeypatch, name, expected):
    limits = []
    monkeypatch.setattr(devices, "available", lambda: {name: mx.Device(mx.cpu)})
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**33})
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    with LLM(tiny_llama, engine="mlx"):
        assert limits == expected


def test_the_device_draws_what_the_host_draws_for_a_mixed_batch():
    chance = np.random.default_rng(0)
    controls = [{}, {"top_k": 1}, {"top_k": 40, "top_p": 0.5}, {"top_p": 0}, {"top_p": 0.95}, {"min_p": 0.05}]
    samplers = [
        NumpySampler(
            SamplerSettings(
                temperature=[0, 0.3, 1, 2][i % 4], seed=2**64 - 1 - i, choice=i, vocab_size=4000 + i, **control
            ),
            i,
        )
        for i, control in enumerate(controls * 4 + controls[::-1] * 12)
    ]
    samplers += steered_samplers(5000)
    logits = chance.normal(0, 3, (len(samplers), 5000)).astype(np.float32)
    logits[:96, 4500] = 99  # padding
    expected = [sampler.sample(row).item() for sampler, row in zip(samplers, logits, strict=True)]
    assert sampling.sample(mx.array(logits), samplers).read() == expected


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_damaged_weights_are_an_error_and_not_a_token(tmp_path, value):
    tensors = load_file(path := write_checkpoint(tmp_path) / "model.safetensors")
    tensors["model.embed_tokens.weight"][200, 0] = value
    tensors["model.norm.weight"][1] = value
    save_file(tensors, path)
    with LLM(tmp_path, engine="mlx") as llm, pytest.raises(EngineError, match="not finite"):
        llm.generate("hi", GREEDY)


def test_bad_ids_and_devices_are_refused(whole, tiny_llama):
    with pytest.raises(EngineError, match="from 0 to 257"):
        whole.infer("a", [258])
    with pytest.raises(ConfigError, match="no device 'cpu:1'"):
        LLM(tiny_llama, engine="mlx", device="cpu:1")


@pytest.mark.parametrize(
    ("dtype", "quantize", "bound"),
    [("float16", "none", 0.01), ("bfloat16", "none", 0.08), ("float32", "int8", 0.1), ("float16", "int4", 1.0)],
)
def test_a_lower_precision_stays_near_float32_whole_or_split(tiny_llama, dtype, quantize, bound):
    exact, whole = scores(tiny_llama), scores(tiny_llama, dtype=dtype, quantize=quantize)
    assert 0 < np.abs(whole - exact).mean() < bound < exact.std()
    assert scores(tiny_llama, dtype=dtype, quantize=quantize, split=[3, 1]) == pytest.approx(whole, abs=1e-5)


def quantised(folder, choose):
    """Write a checkpoint as mlx-lm would, and its twin in floats. `choose` gives a matrix's group size and bits."""
    packed, twin = (write_checkpoint(folder / name, **WIDE) for name in ("packed", "twin"))
    stored, floats = load_file(packed / "model.safetensors"), load_file(twin / "model.safetensors")
    for name in [name for name, tensor in stored.items() if tensor.ndim == 2 and choose(name)]:
        parts = mx.quantize(mx.array(stored[name]), *choose(name))
        floats[name] = np.array(mx.dequantize(*parts, *choose(name)))
        for kind, part in zip(("weight", "scales", "biases"), parts, strict=True):
            stored[name.replace("weight", kind)] = np.array(part)
    save_file(stored, packed / "model.safetensors")
    save_file(floats, twin / "model.safetensors")
    section = {"group_size": 64, "bits": 4, "mode": "affine"}
    edit_json(packed / "config.json", quantization=section, quantization_config=section)
    return packed, twin


def mixed(name):
    return (
        None if "layers.0.mlp.up" in name else (32, 6) if "v_proj" in name else (128, 3) if "down" in name else (64, 4)
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_the_core_unpacks_what_mlx_packs(tmp_path, bits):
    packed, twin = (Checkpoint(str(folder)).weights for folder in quantised(tmp_path, lambda _: (64, bits)))
    for name, layer in (("embedding", None), ("qkv", 1), ("mlp_out", 3)):
        np.testing.assert_allclose(packed.read(name, layer).weight, twin.read(name, layer).weight, atol=1e-6)


@pytest.mark.parametrize("choose", [lambda _: (64, 4), mixed], ids=["4 bits", "mixed"])
def test_a_checkpoint_in_mlxs_format_runs_as_it_is_stored(tmp_path, choose, monkeypatch):
    packed, twin = quantised(tmp_path, choose)
    expected = scores(twin)
    if choose is not mixed:
        monkeypatch.setattr("infercore.models.PackedMatrix.unpack", None)
        assert scores(packed, quantize="int8") == pytest.approx(expected, abs=1e-3)
    assert scores(packed) == pytest.approx(expected, abs=1e-3)
    assert scores(packed, split=[1, 3]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_a_node_is_sent_the_scales_of_a_packed_checkpoint_too(tmp_path):
    packed, twin = quantised(tmp_path, mixed)
    with LLM(twin, engine="mlx", dtype="float32") as llm:
        expected = llm.generate("Hello", GREEDY)[0].text
    with Cluster() as cluster:
        node = cluster.node("a", "--engine", "mlx", env={"INFERCORE_CACHE_DIR": str(tmp_path / "node")})
        head = cluster.head([node], "--model", packed, "--engine", "mlx", "--dtype", "float32", "--split", "1,3")
        assert complete(head, {"prompt": "Hello", "max_tokens": 8, "ignore_eos": True}) == expected


def test_another_mode_or_a_wrong_shape_is_refused(tmp_path):
    packed, _ = quantised(tmp_path, lambda _: (64, 4))
    edit_json(packed / "config.json", intermediate_size=192)
    with pytest.raises(ModelError, match=r"config\.json implies"):
        LLM(packed, engine="mlx")
    config = json.loads((packed / "config.json").read_text())
    edit_json(packed / "config.json", quantization=config["quantization"] | {"mode": "nvfp4"})
    with pytest.raises(ModelError, match="nvfp4"):
        LLM(packed, engine="mlx")
