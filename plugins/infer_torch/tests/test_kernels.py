"""Each Triton kernel against its reference."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from infercore.models import AttentionSpec, GatedDeltaNetSpec, MlpSpec, NormSpec
from infercore_torch.delta_rule import DeltaRule
from infercore_torch.kernels import CHUNK_SIZE, LONGEST_STEP, PAGE_SIZE, Layout, Runs, Tiles, reference
from infercore_torch.mixers import AbsorbedSpec, kv_parts
from infercore_torch.weights import HeadNorms, Norm
from tests.support.tensors import assert_close


@pytest.mark.parametrize(
    ("kind", "width", "has_update"), [("rms", 960, True), ("rms", 64, False), ("layer", 100, True)]
)
def test_norm_with_residual(fused, dtype, kind, width, has_update):
    norm = Norm(NormSpec(kind, 0.1), torch.randn(width), torch.randn(width) if kind == "layer" else None, dtype)
    residual, update = torch.randn(3, width) + 1, torch.randn(3, width).to(dtype) if has_update else None
    expected_residual = residual.clone()
    assert_close(fused.add_norm(residual, update, norm), reference.add_norm(expected_residual, update, norm))
    assert_close(residual, expected_residual)


@pytest.mark.parametrize(
    ("activation", "gated"), [*product(["silu", "gelu", "gelu_tanh", "relu"], [True, False]), ("swiglu_oai", True)]
)
def test_activation(fused, dtype, activation, gated):
    mlp = MlpSpec(size=1100, activation=activation, gated=gated)
    x = (3 * torch.randn(2, 1100 * (1 + gated))).to(dtype)
    x[0, :2] = torch.tensor([-300, 300])
    assert_close(fused.activate(x, mlp), reference.activate(x.clone(), mlp))


def lay_out(rows, tile_sizes):
    """Rows are (start, length). Each sequence's pages are scattered, and there is an empty tile, as in a graph."""
    table = (1 + torch.randperm(len(rows) * 12)).view(len(rows), 12).int()
    places, tiles = [], {}
    for slot, (start, length) in reversed(list(enumerate(rows))):
        size = tile_sizes[length > LONGEST_STEP]
        own = tiles.setdefault(size, [(0, 0)])
        own += [(len(places) + i, min(size, length - i)) for i in range(0, length, size)]
        places += [(0, start + i, slot) for i in range(length)]
    kinds = tuple(Tiles(torch.tensor(own).int(), size) for size, own in tiles.items())
    return Layout(torch.tensor(places).int(), kinds, table)


def fill_cache(layout, rows, spec, dtype):
    """Whatever no sequence has written is NaN, as memory that was never set may be."""
    parts = kv_parts(spec) or 2
    cache = torch.full(
        (1 + layout.table.numel(), parts, spec.kv_heads, PAGE_SIZE, spec.head_dim), torch.nan, dtype=dtype
    )
    for slot, (start, length) in enumerate(rows):
        positions = torch.arange(start if spec.kv_source is None else start + length)
        written = torch.randn(len(positions), parts, spec.kv_heads, spec.head_dim).to(dtype)
        cache[layout.table[slot, positions // PAGE_SIZE], :, :, positions % PAGE_SIZE] = written
    return cache


BATCHES = {
    "one short row": [(0, 1)],
    "one long row": [(190, 1)],
    "decoding": [(15, 1), (16, 1), (130, 1), (0, 1), (63, 1)],
    "drafts across a split": [(56, 16)],
    "ragged": [(40, 1), (0, 37), (140, 20), (5, 3)],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "rotated", "window"),
    [(6, 2, 32, 32, None), (2, 2, 24, 0, None), (4, 1, 128, 64, None), (2, 1, 16, 8, 11), (1, 1, 16, 0, 70)],
)
@pytest.mark.parametrize("batch", BATCHES)
def test_rope_with_the_cache_write_and_then_attention(fused, dtype, batch, heads, kv_heads, head_dim, rotated, window):
    spec = AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=head_dim, scale=2 * head_dim**-0.5, window=window)
    check_attention(fused, dtype, BATCHES[batch], spec, rotated)


KINDS = {
    "sinks": AttentionSpec(heads=4, kv_heads=2, head_dim=16, scale=0.2, window=70),
    "shared": AttentionSpec(heads=6, kv_heads=2, head_dim=24, scale=0.2, window=11, kv_source=0),
    "wide": AttentionSpec(heads=36, kv_heads=2, head_dim=512, scale=0.05),
    "latent": AbsorbedSpec(heads=3, kv_heads=1, head_dim=32, value_dim=24, scale=0.2),
    "wide latent": AbsorbedSpec(heads=48, kv_heads=1, head_dim=576, value_dim=512, scale=0.05),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_attention(fused, dtype, kind):
    spec = KINDS[kind]
    sinks = 2 + torch.randn(spec.heads) if kind == "sinks" else None
    for rows in [[(17, 1)]] if "wide" in kind else [[(90, 1)], [(0, 17), (40, 2)]]:
        check_attention(fused, dtype, rows, spec, 8, sinks)


@pytest.mark.slow
@pytest.mark.parametrize("case", [*BATCHES, "shared"])
@pytest.mark.usefixtures("fused")
def test_the_default_norms_rope_and_attention(kernel_device, dtype, case):
    from infercore_torch.kernels.tuning import Chip
    from infercore_torch.proven.kernels import ProvenKernels

    kernels = ProvenKernels(Chip.of(torch.device(kernel_device), is_experimental=False))
    spec, rows = (
        KINDS.get(case, AttentionSpec(heads=6, kv_heads=2, head_dim=24, scale=0.4)),
        BATCHES.get(case, [(40, 2)]),
    )
    size = 21 if max(length for _, length in rows) > LONGEST_STEP else 1
    check_attention(kernels, dtype, rows, spec, 16, tile_sizes=(size, size))


def check_attention(fused, dtype, rows, spec, rotated, sinks=None, tile_sizes=None):
    layout = lay_out(rows, tile_sizes or fused.tile_sizes(spec, torch.empty(0, dtype=dtype)))
    cache = fill_cache(layout, rows, spec, dtype)
    angles = 6 * torch.rand(192, rotated // 2)
    rotary = torch.stack((angles.cos(), angles.sin()), 1) if rotated else None
    qkv = torch.randn(len(layout.places), spec.qkv_size).to(dtype)
    gains = 1 + torch.randn(spec.heads + spec.kv_heads * (spec.kv_source is None), spec.head_dim) / 9
    norms = HeadNorms(gains, 0.1) if spec.kv_heads == 2 else None
    expected_qkv, expected_cache = qkv.clone(), cache.clone()
    reference.rotate_and_store(expected_qkv, expected_cache, layout, rotary, norms, spec)
    fused.rotate_and_store(qkv, cache, layout, rotary, norms, spec)
    assert_close(qkv[:, : spec.query_size], expected_qkv[:, : spec.query_size])
    assert_close(cache, expected_cache)
    expected = reference.attend(qkv, cache, layout, spec, sinks)
    assert expected.isfinite().all()
    assert_close(fused.attend(qkv, cache, layout, spec, sinks), expected)


def runs_of(lengths):
    """Odd rows write their state where they read it, and even ones to a buffer of their own."""
    firsts = np.cumsum([0, *lengths]).tolist()
    runs = [(firsts[i], length, i, i if i % 2 else len(lengths) + i) for i, length in enumerate(lengths)]
    steps, prompts = [run for run in runs if run[1] <= LONGEST_STEP], [run for run in runs if run[1] > LONGEST_STEP]
    chunks = [(i, offset) for i, run in enumerate(prompts) for offset in range(0, run[1], CHUNK_SIZE)]
    return Runs(*(torch.tensor(each).int().view(-1, n) for each, n in ((steps, 4), (prompts, 4), (chunks, 2))))


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[1, 1, 1], [2, 1, 7, CHUNK_SIZE, 2 * CHUNK_SIZE + 5]], ids=["decoding", "ragged"])
@pytest.mark.parametrize(("key_heads", "key_dim", "value_dim", "conv_size"), [(1, 24, 40, 4), (2, 8, 16, 2)])
def test_convolution_and_then_the_delta_rule(fused, dtype, lengths, key_heads, key_dim, value_dim, conv_size):
    sizes = {"key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim, "conv_size": conv_size}
    spec, runs, buffers = GatedDeltaNetSpec(value_heads=2, **sizes), runs_of(lengths), 2 * len(lengths)
    rule = DeltaRule(spec, torch.randn(conv_size, spec.qkv_size) / 2, torch.tensor([-0.01, -3]), torch.randn(2))
    qkv, rates = torch.randn(sum(lengths), spec.qkv_size).to(dtype), torch.randn(sum(lengths), 4)
    history, matrices = torch.randn(buffers, conv_size - 1, spec.qkv_size), torch.randn(buffers, 2, key_dim, value_dim)
    expected_history, expected_matrices = history.clone(), matrices.clone()
    convolved = reference.convolve(qkv, expected_history, runs, rule)
    assert_close(fused.convolve(qkv, history, runs, rule), convolved)
    assert_close(history, expected_history)
    expected = reference.delta_rule(convolved, rates, expected_matrices, runs, rule)
    assert_close(fused.delta_rule(convolved, rates, matrices, runs, rule).to(dtype), expected.to(dtype))
    assert_close(matrices.to(dtype), expected_matrices.to(dtype))


@pytest.mark.parametrize(("is_tiled", "owners"), [(False, [0, 0, 1, 1]), (True, [0, 1, 0, 1])])
def test_each_value_head_uses_its_own_key_head(fused, is_tiled, owners):
    spec = GatedDeltaNetSpec(key_heads=2, value_heads=4, key_dim=8, value_dim=8, conv_size=2, is_tiled=is_tiled)
    rule, runs = DeltaRule(spec, torch.empty(0), -torch.rand(4), torch.randn(4)), runs_of([1, 17])
    both, values, rates = torch.randn(18, 2, 2, 8), torch.randn(18, 32), torch.randn(18, 8)
    shared, copied = (torch.cat((each.flatten(1), values), 1) for each in (both, both[:, :, owners]))
    matrices, unshared = torch.randn(4, 4, 8, 8), replace(rule, spec=replace(spec, key_heads=4))
    expected = reference.delta_rule(copied, rates, matrices.clone(), runs, unshared)
    for kernels in (reference, fused):
        assert_close(kernels.delta_rule(shared, rates, matrices.clone(), runs, rule), expected)


def test_gated_norm(fused, dtype):
    norm = Norm(NormSpec("rms", 0.1), torch.randn(24), None, dtype)
    x, gate = torch.randn(3, 5, 24), (3 * torch.randn(3, 5 * 24)).to(dtype)
    assert_close(fused.gated_norm(x, gate, norm), reference.gated_norm(x, gate, norm))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "kind", "shape", "others", "shared_memory"),
    [
        (90, "bfloat16", "llama-8b", ("Q4_K", "Q6_K", "IQ4_XS", "glm", "gemma4-shared"), 227),
        (86, "float16", "gpt2", ("MXFP4", "Q5_K", "Q8_0", "gpt-oss"), 99),
        (89, "float32", "smollm2", ("Q5_0", "IQ4_NL", "Q4_0", "gemma4"), 99),
    ],
)
@pytest.mark.usefixtures("kernel_device")
def test_every_kernel_compiles_for_a_gpu_and_fits_it(tmp_path, capability, kind, shape, others, shared_memory):
    """The interpreter accepts much that the compiler does not, and has neither bfloat16 nor limits."""
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), kind, shape, *others]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=env).splitlines()]
    names = {"_add_norm", "_activate", "_rotate_and_store", "_attend", "_merge", "_multiply", "_sample"}
    names |= {"_convolve", "_step", "_solve", "_scan", "_gated_norm", "_route", "_sort", "_combine"}
    names |= {"_multiply_packed", "_perturb"}
    assert {kernel["name"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["code"] > 0
        assert kernel["shared"] <= shared_memory * 1024
        assert not kernel["approximate_log"]  # it would draw other tokens than the host does
        assert kernel["name"] != "_multiply" or not kernel["spilled"]
        has_matmuls = kernel["name"] in ("_attend", "_multiply", "_multiply_packed", "_solve", "_scan")
        assert kernel["tensor_cores"] == (has_matmuls and kind != "float32")
