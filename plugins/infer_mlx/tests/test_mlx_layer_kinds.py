"""What the families' logits do not show: the memory that their layers take, long heads, and run-ahead."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from infercore.llm import EngineFactory
from infercore.testing.rig import Piece, rigged
from infercore_mlx import attention, weights
from infercore_mlx.cache import BLOCK_SIZE
from infercore_mlx.matrices import Floats, stacked
from tests.reference.test_quantized import AFFINE, FP4, as_mlx_lm_saves
from tests.support.families import CASES, save_random
from tests.support.quantized import quantize
from tests.support.reference import TOLERANCE

pytestmark = pytest.mark.slow

TEXT = list(range(10, 50))
USUAL, NARROW = AFFINE | {"group_size": 64}, "q_b_proj|embed_q|o_proj|down_proj"  # 64 does not divide their rows


def loaded(folder, **options):
    factory = EngineFactory(folder, **{"engine": "mlx", "dtype": "float32", "max_context": 256} | options)
    return rigged(factory, factory.whole)


def logits_of(network, text):
    with torch.inference_mode():
        return network(torch.tensor([text])).logits[0].numpy()


@pytest.mark.parametrize(
    ("case", "changes", "numbers"),
    [
        ("gemma4_text dense", {"global_head_dim": 512}, 2 * 2 * (2 * 16 + 512)),
        ("glm4_moe_lite plain", {"kv_lora_rank": 288}, 4 * (16 + 288)),
        ("gemma4 small", {}, 2 * 2 * 2 * (16 + 32)),
    ],
)
def test_long_heads_take_queries_in_pieces_and_caches_take_what_was_estimated(
    tmp_path, monkeypatch, case, changes, numbers
):
    expected = logits_of(save_random(tmp_path, CASES[case] | changes), TEXT)
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 4 * 40 * 13)
    with loaded(tmp_path) as rig:
        assert np.abs(rig.infer("a", TEXT) - expected).max() < TOLERANCE
        held = sum(array.nbytes for cache in rig.stage.engine._decoder.caches.of("a") for array in cache.arrays)
        assert held / BLOCK_SIZE == sum(each.token_bytes for each in rig.stage.engine.costs().layers) == 4 * numbers


def test_a_run_ahead_reads_the_layer_inputs_of_the_token_that_was_drawn(tmp_path, monkeypatch):
    network = save_random(tmp_path, CASES["gemma4 small"])
    with loaded(tmp_path) as rig:
        text = [*TEXT, rig.answers(Piece("a", TEXT))[0].token]
        monkeypatch.setattr(rig.stage.engine, "_run", None)  # only the step that was queued can answer
        (answer,) = rig.answers(Piece("a", text, len(TEXT)))
    expected = torch.tensor(logits_of(network, text)[-1]).log_softmax(0)
    assert answer.logprobs == pytest.approx([expected.max().item()], abs=TOLERANCE)


@pytest.mark.parametrize(
    ("case", "convert", "kept"),
    [
        ("gpt_oss yarn", lambda folder: quantize(folder, "mxfp4"), ("mxfp4", 4)),
        (
            "gpt_oss yarn",
            lambda folder: as_mlx_lm_saves(folder, FP4, [("attn|embed|head|router", AFFINE)]),
            ("mxfp4", 4),
        ),
        ("glm4_moe_lite plain", lambda folder: as_mlx_lm_saves(folder, USUAL, [(NARROW, AFFINE)]), ("affine", 4)),
        ("glm4_moe_lite plain", lambda folder: quantize(folder, "awq"), ("affine", 5)),
    ],
    ids=["MXFP4", "MXFP4 by mlx-lm", "switch_mlp", "AWQ"],
)
def test_quantised_experts_keep_their_codes(tmp_path, monkeypatch, caplog, case, convert, kept):
    save_random(folder := tmp_path / "model", CASES[case])
    with loaded(convert(folder)[0]) as rig:
        expected = rig.infer("a", TEXT)
    parts, linear = [], weights.Linear
    monkeypatch.setattr(weights, "Linear", lambda own, bias: parts.extend(own) or linear(own, bias))
    with loaded(folder) as rig:
        assert np.abs(rig.infer("a", TEXT) - expected).max() < TOLERANCE
        costs = rig.stage.engine.costs()
    assert {(part.mode, part.bits) for part in parts if part.weight.ndim == 3} == {kept}
    held = sum(each.nbytes for part in parts for each in vars(part).values() if isinstance(each, mx.array))
    estimate = sum(each.weight_bytes for each in costs.layers) + costs.head_bytes + costs.first_bytes
    assert held == pytest.approx(estimate, rel=0.1)
    assert "The weights in" not in caplog.text


def test_experts_are_stacked_in_place():
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    (stack,) = stacked(([Floats(mx.full((256, 256), float(expert)))] for expert in range(32)), 32)
    assert mx.get_peak_memory() - before < 1.2 * stack.weight.nbytes
    assert stack.weight[:, -1, -1].tolist() == list(range(32))


def test_experts_in_unlike_formats_share_a_stack_of_floats(tmp_path):
    save_random(folder := tmp_path / "model", CASES["qwen3_moe plain"])
    with loaded(quantize(folder, "gptq", left=r"experts\.5\.")[0]) as twin, loaded(folder) as rig:
        assert np.abs(rig.infer("a", TEXT) - twin.infer("a", TEXT)).max() < TOLERANCE
