"""Quantised GGUF files, most of whose formats keep their own codes."""

import mlx.core as mx
import numpy as np
import pytest

from infercore import LLM, SamplingParams
from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from infercore_mlx import blocks, weights
from infercore_mlx.precision import Precision, choose_precision
from tests.support.gguf_files import MIXED, Q4_K_M, write_gguf

SMALL = {"engine": "mlx", "dtype": "float32", "max_context": 64, "max_sequences": 2}
KEPT = MIXED | {"output": "Q4_K"}
FILES = {name: (name, 0) for name in blocks.BITS} | {"mixed": (KEPT, 0), "MoE": (KEPT, 4)}


@pytest.fixture
def write(tmp_path):
    return lambda types, **options: write_gguf(tmp_path / "model.gguf", types, **{"layers": 2, "inner": 256} | options)


def scores(model, **options):
    with LLM(model, **SMALL | options) as llm:
        (result,) = llm.generate([list(range(3, 250, 30))], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([each.logprob for each in result.prompt_logprobs])


def checkpoint_of(path):
    return EngineFactory(path, **SMALL).config.checkpoint


@pytest.mark.parametrize(("types", "experts"), FILES.values(), ids=FILES)
def test_packed_weights_score_as_the_unpacked_do_whole_or_split(write, types, experts):
    expected = scores(path := write(types, experts=experts), quantize="none")
    assert scores(path) == pytest.approx(expected, abs=1e-4)
    assert scores(path, split=[1, 1]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", blocks.BITS)
def test_float16_rounds_only_scales_that_are_products(write, name):
    (part,) = checkpoint_of(write(name, layers=1)).weights.blocks("mlp_out", 0)
    actual, expected = np.array(blocks.repacked(part, mx.float16).times(mx.eye(256))).T, part.floats()
    bound = 1e-3 if name in ("Q4_K", "Q5_K", "IQ4_XS") else 0
    assert np.linalg.norm(actual - expected) <= bound * np.linalg.norm(expected)


@pytest.mark.parametrize("block_format", ["Q4_K", None])
def test_each_part_of_a_matrix_gets_its_own_rows_and_bias(write, monkeypatch, block_format):
    checkpoint, bias = checkpoint_of(write(MIXED | {"attn_k": "Q3_K"})), np.arange(512, dtype=np.float32) / 512
    monkeypatch.setattr(checkpoint.weights, "bias", lambda *_: bias)
    monkeypatch.setattr(weights, "_WEIGHTS_AT_ONCE", 100 * 256)
    linear = weights.Loader(checkpoint, Precision("float32", None, block_format), 1).linear("qkv")
    np.testing.assert_allclose(linear(mx.eye(256)), checkpoint.weights.read("qkv", 1).weight.T + bias, atol=1e-6)


@pytest.mark.parametrize(
    ("types", "experts", "ratio"),
    [("Q4_K", 0, 1.12), ("Q5_0", 4, 1.1), ("Q8_0", 0, 1.06), ("MXFP4", 4, 1), ("Q6_K", 0, 1.3), ("IQ4_XS", 0, 2.12)],
)
def test_weights_take_what_was_estimated_and_a_known_multiple_of_the_file(write, monkeypatch, types, experts, ratio):
    parts, linear = [], weights.Linear
    monkeypatch.setattr(weights, "Linear", lambda own, bias: parts.extend(own) or linear(own, bias))
    factory = EngineFactory(path := write(types, experts=experts), **SMALL | {"dtype": "float16"})
    with rigged(factory, factory.whole) as rig:
        costs = rig.stage.engine.costs()
    held = sum(each.nbytes for part in parts for each in vars(part).values() if isinstance(each, mx.array))
    estimate, routers = sum(each.weight_bytes for each in costs.layers) + costs.head_bytes, 2 * experts * 256 * 2
    assert held == estimate + routers  # they are float32, and are estimated as float16
    assert estimate < ratio * path.stat().st_size


@pytest.mark.parametrize(
    ("types", "quantize", "precision", "warning"),
    [
        ("Q4_K", None, "Q4_K with float32", ""),
        ("Q4_K", "int4", "Q4_K with float32", "--quantize int4 changes nothing"),
        ("Q4_K", "none", "float32", "in Q4_K are unpacked to floats"),
        (Q4_K_M, None, "Q4_K and int8 with float32", "in Q6_K are quantised again, to int8"),
        (Q4_K_M, "int4", "Q4_K and int4 with float32", "in Q6_K are quantised again, to int4"),
        ("Q2_K", None, "int8 with float32", "in Q2_K are quantised again, to int8"),
        ("IQ4_XS", None, "IQ4_XS with float32", "keep their values, but take 10 bits each, where the file has 4.25"),
    ],
)
def test_the_precision_and_the_log_say_what_is_kept(write, caplog, types, quantize, precision, warning):
    factory = EngineFactory(write(types, layers=1), **SMALL, quantize=quantize)
    with rigged(factory, factory.whole) as rig:
        assert rig.stage.capabilities.precision == precision
    assert warning in caplog.text
    assert len(caplog.messages) == bool(warning)


@pytest.mark.parametrize("experts", [0, 4])
def test_q6_k_at_8_bits_stays_near(write, experts):
    exact = scores(path := write(Q4_K_M | {"ffn_up": "Q6_K"}, experts=experts), quantize="none")
    assert 0 < np.abs(scores(path) - exact).mean() < 0.05 < exact.std()


@pytest.mark.parametrize(
    ("types", "features", "dtype"),
    [("Q4_0", (), "float16"), ("Q4_0", ("post_norms",), "bfloat16"), ("MXFP4", (), "bfloat16")],
)
def test_metal_computes_in_the_type_of_the_files_scales_unless_that_overflows(
    write, monkeypatch, types, features, dtype
):
    config = EngineFactory(write(types, layers=1), engine="mlx").config
    monkeypatch.setattr(type(config.checkpoint.spec), "features", property(lambda _: features))
    assert choose_precision(config.checkpoint, config, "metal").dtype == dtype
