"""Quantised GGUF files, which the paged path keeps packed. The plain path unpacks all but MXFP4."""

from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest
import torch

import infercore_gguf
from infercore import LLM, SamplingParams
from infercore.llm import EngineFactory
from infercore.models import ExpertsSpec, MlpSpec
from infercore.testing.rig import rigged
from infercore_torch.arena import Arena
from infercore_torch.kernels import reference
from infercore_torch.matmul import RoutingRule
from infercore_torch.paged.loader import PagedLoader
from infercore_torch.plain.loader import PlainLoader
from infercore_torch.planes import PlanarMatrix
from infercore_torch.precision import Precision
from infercore_torch.weights import LayerLoader
from tests.support.gguf_files import COMMON, MIXED, Q4_K_M, write_gguf
from tests.support.paged import paged_registry
from tests.support.tensors import assert_close

SMALL = {"engine": "torch", "dtype": "float32", "threads": 1, "max_context": 64, "max_sequences": 2}
RARE = Q4_K_M | {"attn_q": "Q3_K", "attn_k": "F16"}
FILES = {name: (name, 0) for name in COMMON} | {"mixed": (MIXED, 0), "MoE": (MIXED, 4)}
PAGED = partial(PagedLoader, kernels=reference)


@pytest.fixture
def paged(device):
    (registry := paged_registry()).register(infercore_gguf)
    return SMALL | {"registry": registry, "device": "cuda" if device == "cuda" else "cpu"}


@pytest.fixture
def write(tmp_path):
    return lambda types, **options: write_gguf(tmp_path / "model.gguf", types, **{"layers": 2} | options)


def scores(model, **options):
    """Of a prompt, and then of decoding steps."""
    with LLM(model, **options) as llm:
        params = SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=0, logprobs=0, ignore_eos=True)
        (result,) = llm.generate([list(range(3, 250, 20))], params)
    return np.array([each.logprob for each in (*result.prompt_logprobs, *result.logprobs)])


def unpacked_scores(model):
    return scores(model, **SMALL, device="cpu", quantize="none")


def precision_of(model, **options):
    factory = EngineFactory(model, **options)
    with rigged(factory, factory.whole) as rig:
        return rig.stage.capabilities.precision


@pytest.mark.parametrize("name", COMMON)
def test_the_look_up_and_the_kernel_give_the_files_values(write, fused, dtype, kernel_device, name):
    path = write(name, layers=1, inner=512 if "_K" in name or name == "IQ4_XS" else 96)
    (stored,) = (each for each in gguf.GGUFReader(path).tensors if each.name == "blk.0.ffn_down.weight")
    weights = torch.tensor(gguf.dequantize(stored.data, stored.tensor_type)[:40])
    (part,) = EngineFactory(path, **SMALL).config.checkpoint.weights.blocks("mlp_out", 0)
    matrix = PlanarMatrix.of([part[:7], part[7:40]], Arena(torch.device(kernel_device)))
    assert torch.equal(matrix.look_up(torch.tensor([39, 0, 7])), weights[[39, 0, 7]])
    for rows in (1, 20):
        x = torch.randn(rows, part.columns).to(dtype)
        assert_close(fused.matmul(matrix, None, None)(x), (x.float() @ weights.to(dtype).float().T).to(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "columns"), [("MXFP4", 2880), ("Q5_0", 704), ("Q4_0", 2112)])
def test_the_grouped_matmul_takes_columns_that_no_tile_divides(write, fused, kernel_device, name, columns):
    (part,) = EngineFactory(write(name, layers=1, hidden=64, inner=columns), **SMALL).config.checkpoint.weights.blocks(
        "mlp_out", 0
    )
    matrix = replace(PlanarMatrix.of([part[:60]], Arena(torch.device(kernel_device))), experts=3)
    arguments = matrix, torch.randn(60).half(), MlpSpec(size=10, activation="swiglu_oai", gated=True)
    for rows in (1, 2):
        routing = fused.route(torch.randn(rows, 3), RoutingRule(ExpertsSpec(count=3, chosen=1, renormalise=True)))
        x = (torch.randn(rows, columns) / 8).half()
        assert_close(fused.matmul(*arguments)(x, routing), reference.matmul(*arguments)(x, routing))


@pytest.mark.parametrize(("types", "experts"), FILES.values(), ids=FILES)
def test_packed_weights_score_as_the_unpacked_do_whole_or_split(write, paged, types, experts):
    expected = unpacked_scores(path := write(types, experts=experts))
    assert scores(path, **paged) == pytest.approx(expected, abs=1e-4)
    assert scores(path, **paged, split=[1, 1]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("types", "experts"), [FILES["MXFP4"], FILES["MoE"]])
def test_the_plain_path_computes_on_mxfp4(write, types, experts):
    path = write(types, experts=experts)
    assert scores(path, **SMALL, device="cpu") == pytest.approx(unpacked_scores(path), abs=1e-4)


@pytest.mark.slow
def test_the_triton_kernels_run_a_file_of_many_formats(write, kernel_device):
    path = write(
        {"": "Q5_0", "attn_v": "Q8_0", "ffn_up": "MXFP4", "token_embd": "IQ4_NL"}, layers=1, hidden=64, inner=32
    )
    options = {"engine_options": {"kernels": "triton"}}
    assert scores(path, **SMALL, device=kernel_device, **options) == pytest.approx(unpacked_scores(path), abs=1e-4)


@pytest.mark.parametrize(
    ("loader", "types", "kept"),
    [
        (PAGED, MIXED, COMMON),
        (PAGED, RARE, COMMON),
        (PAGED, RARE, ()),
        (PlainLoader, RARE | {"attn_k": "MXFP4"}, ["MXFP4"]),
    ],
)
def test_each_part_of_a_matrix_gets_its_own_rows_and_bias(write, monkeypatch, loader, types, kept):
    checkpoint, bias = EngineFactory(write(types), **SMALL).config.checkpoint, np.arange(512, dtype=np.float32)
    monkeypatch.setattr(checkpoint.weights, "bias", lambda *_: bias)
    precision, arena = Precision(torch.float32, kept_formats=frozenset(kept)), Arena(torch.device("cpu"))
    matmul = LayerLoader(loader(checkpoint, precision, arena), 1).matmul("qkv")
    np.testing.assert_allclose(matmul(torch.eye(256)), checkpoint.weights.read("qkv", 1).weight.T + bias, rtol=1e-6)


@pytest.mark.parametrize(("types", "experts"), FILES.values(), ids=FILES)
def test_weights_take_what_was_estimated_and_at_most_a_twentieth_more_than_the_file(
    write, paged, monkeypatch, types, experts
):
    held, empty = [], Arena.empty
    monkeypatch.setattr(Arena, "empty", lambda *arguments: held.append(empty(*arguments)) or held[-1])
    factory = EngineFactory(path := write(types, experts=experts), **paged)
    with rigged(factory, factory.whole) as rig:
        costs = rig.stage.engine.costs()
    estimate = sum(each.weight_bytes for each in costs.layers) + costs.first_bytes + costs.head_bytes - costs.tied_bytes
    assert sum(each.nbytes for each in held if each.ndim == 2) == estimate < 1.05 * path.stat().st_size


@pytest.mark.parametrize(
    ("types", "quantize", "on_paged", "on_plain"),
    [
        (Q4_K_M, None, "Q4_K with float32", "float32"),
        (Q4_K_M, "none", "float32", "float32"),
        (Q4_K_M, "int8", "Q4_K with float32", "int8 with float32"),
        (RARE, None, "Q4_K and int8 with float32", "float32"),
        (RARE, "int4", "Q4_K and int4 with float32", "int4 with float32"),
        ("MXFP4", None, "MXFP4 with float32", "MXFP4 with float32"),
        ("MXFP4", "none", "float32", "float32"),
        ("Q2_K", None, "int8 with float32", "float32"),
    ],
)
def test_the_precision_says_what_is_kept_and_what_is_not(write, paged, types, quantize, on_paged, on_plain):
    path = write(types, layers=1)
    assert precision_of(path, **paged, quantize=quantize) == on_paged
    assert precision_of(path, **SMALL, device="cpu", quantize=quantize) == on_plain


def test_what_is_quantised_again_is_reported_and_stays_near(write, paged, caplog):
    exact = unpacked_scores(path := write(RARE))
    assert "Q3_K, Q4_K, Q6_K are unpacked to floats" in caplog.text
    for options, names in ((paged, "Q3_K"), (SMALL | {"device": "cpu", "quantize": "int8"}, "Q3_K, Q4_K, Q6_K")):
        assert 0 < np.abs(scores(path, **options) - exact)[:12].mean() < 0.05 < exact.std()
        assert f"in F16, {names} are quantised again, to int8" in caplog.text
