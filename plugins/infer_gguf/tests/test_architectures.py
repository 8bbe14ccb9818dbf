"""What a file's keys and tensors come to, and which are refused. The reference tests compare the logits."""

import json
import math
import re
import struct

import numpy as np
import pytest

from infercore import ModelError
from infercore.contract import Shard
from infercore.models import Config
from infercore.models.families import BUILT_IN
from infercore.plugins import Registry
from infercore_gguf.contents import open_model
from infercore_gguf.names import adapt
from tests.support.gguf_files import write_gguf
from tests.support.gguf_headers import MODELS, model


@pytest.fixture(scope="module")
def registry():
    return Registry.installed()


@pytest.fixture
def opened(tmp_path, registry):
    """A key of the architecture is given without its prefix."""

    def open_changed(architecture, keys=None, shapes=None):
        whole = {
            name if name.startswith(("general.", "prism.")) else f"{architecture}.{name}": value
            for name, value in (keys or {}).items()
        }
        (path := tmp_path / "m.gguf").write_bytes(model(architecture, whole, shapes))
        return registry.checkpoint(str(path))

    return open_changed


@pytest.mark.parametrize("architecture", MODELS)
def test_the_config_as_json_and_the_shapes_give_a_node_the_same_spec(opened, tmp_path, architecture):
    spec, contents = opened(architecture).spec, open_model(str(tmp_path / "m.gguf"))
    config = Config(json.loads(json.dumps(contents.config, allow_nan=False)))
    family = next(each for each in BUILT_IN if each.model_type == config.get("model_type"))
    assert adapt(family.read(config), config, {name: at.shape for name, at in contents.tensors.items()}) == spec
    assert {*spec.tensors(Shard("m", 0, 0, 1), contents.tensors)} == contents.tensors.keys()


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe", "gemma3", "phi3", "gpt2"])
def test_a_uniform_model_keeps_the_short_form(opened, architecture):
    spec = opened(architecture).spec
    assert not spec.unlike_layers
    assert spec.names.attention_out.name == "blk.{layer}.attn_output"


def test_layers_whose_tensors_differ_are_each_described(opened):
    second = {f"blk.1.{name}.weight": shape for name, shape in MODELS["llama"][1].items()}
    spec = opened("llama", {"block_count": 2}, second | {"blk.1.attn_output.bias": (8,)}).spec
    assert [layer.names.attention_out.bias for layer in spec.unlike_layers] == [False, True]


@pytest.mark.parametrize(
    ("types", "dtype"),
    [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16"), ({"": "F16", "attn_k": "Q8_0"}, "bfloat16")],
)
def test_the_dtype_is_that_of_the_matrices(tmp_path, registry, types, dtype):
    assert registry.checkpoint(str(write_gguf(tmp_path / "m.gguf", types, hidden=64, inner=64))).dtype == dtype


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "mamba"}, "'mamba'. In GGUF, infercore supports: deepseek2, gemma3, gemma4, gpt-oss"),
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.type": "mmproj"}, "mmproj"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"general.type": "imatrix", "general.architecture": None}, "is an importance matrix"),
    ],
)
def test_a_file_that_is_no_supported_model_is_told_what_it_is(opened, keys, message):
    with pytest.raises(ModelError, match=message):
        opened("llama", keys)


@pytest.mark.parametrize(
    ("architecture", "name", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("llama", "attention.causal", False),
        ("llama", "attention.scale", 0.1),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "hidden_activation", "gelu"),
        ("llama", "a_key_of_next_year", [1, 2]),
        ("llama", "prism.hadamard.version", 1),
        ("smollm3", "attention.sliding_window", 4),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen3moe", "expert_weights_norm", False),
        ("qwen3moe", "rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen35moe", "ssm.v_head_reordered", False),
        ("gemma4", "rope.scaling.factor", 8.0),
        ("deepseek2", "attention.temperature_scale", 0.1),
    ],
)
def test_a_setting_that_would_change_the_numbers_is_refused_by_name(opened, architecture, name, value):
    with pytest.raises(ModelError, match=f"sets .*{name} to .*does not support"):
        opened(architecture, {name: value})


def test_settings_that_change_nothing_are_accepted(opened):
    keys = {"attention.causal": True, "final_logit_softcapping": 0.0, "expert_count": 0, "expert_used_count": 0}
    keys |= {"vocab_size": 3, "pooling_type": 3, "rope.scaling.finetuned": True, "general.anything": 1}
    keys |= {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "attention.sliding_window": 0}
    keys |= {"use_parallel_residual": True, "attention.layer_norm_epsilon": 1e-5}
    assert opened("llama", keys).spec == opened("llama").spec


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        (architecture, name)
        for architecture, (keys, *_) in MODELS.items()
        for name in keys
        if name != "rope.scaling.type"
    ],
)
def test_an_absurd_value_is_refused_by_its_key(opened, architecture, name):
    for value in (2**32, -1, math.nan, math.inf, "4"):
        with pytest.raises(ModelError, match=rf"m\.gguf needs .* for {architecture}\.") as raised:
            opened(architecture, {name: value})
        assert name.replace("local.freq_base", "freq_base_swa") in str(raised.value)


@pytest.mark.parametrize(
    ("architecture", "keys", "message"),
    [
        ("llama", {"block_count": None}, "llama.block_count, and has nothing"),
        ("llama", {"attention.head_count": [2, 4]}, "llama.attention.head_count for each layer"),
        ("qwen35", {"attention.head_count_kv": [1, 2]}, "head_count_kv for each layer"),
        ("llama", {"attention.head_count": 3, "attention.head_count_kv": 2}, "no multiple of its head_count_kv"),
        ("llama", {"attention.head_count": 1024, "attention.key_length": 4096}, "1 to 128 for llama.attention.key_l"),
        ("llama", {"attention.value_length": 2}, "llama.attention.value_length"),
        ("llama", {"rope.dimension_count": 2}, "llama.rope.dimension_count"),
        ("phi3", {"rope.dimension_count": 3}, "RoPE on 3 dimensions"),
        ("llama", {"rope.scaling.type": "dynamic"}, "RoPE scaling 'dynamic'"),
        ("llama", {"rope.scaling.type": "yarn"}, "'yarn' with rope_freqs.weight"),
        ("smollm3", {"rope.scaling.type": "longrope"}, "'longrope' with no factors"),
        ("smollm3", {"rope.scale_linear": -1.0}, "rope.scale_linear"),
        ("qwen3moe", {"rope.scaling.factor": 1e7}, "a context is at most"),
        ("llama", {"rope.scaling.factor": 1e-40}, "llama.rope.scaling.factor"),
        ("qwen3moe", {"rope.freq_base": 1.0}, "rope.freq_base"),
        ("qwen3moe", {"expert_used_count": 3}, "from 1 to 2 for qwen3moe.expert_used_count"),
        ("qwen35", {"nextn_predict_layers": 2}, "nextn_predict_layers"),
        ("qwen35moe", {"ssm.inner_size": 5}, "no multiple of its ssm.time_step_rank"),
        ("gpt2", {"attention.head_count": 3}, "no multiple of its head_count"),
        ("gemma4", {"attention.sliding_window_pattern": [True]}, "a window in its last layer"),
        ("gemma4", {"attention.head_count_kv": [0]}, "from 1 to 2 for each of 1 layers"),
        ("gemma4", {"attention.key_length_swa": 3}, "3 for key_length_swa"),
        ("gemma4", {"attention.key_length": 8}, "needs 4 numbers in rope_freqs.weight"),
        (
            "gemma4",
            {"block_count": 2, "attention.sliding_window_pattern": 2, "feed_forward_length": [4, 8]},
            "twice that in the layers that share a KV cache",
        ),
        ("deepseek2", {"expert_gating_func": 1}, "a softmax router, as DeepSeek-V2 has"),
        ("deepseek2", {"expert_gating_func": 4}, "the expert_gating_func 4"),
        ("deepseek2", {"rope.dimension_count": 6}, "from 2 to 5 for deepseek2.rope.dimension_count"),
    ],
)
def test_values_that_do_not_fit_together_are_refused(opened, architecture, keys, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        opened(architecture, keys)


@pytest.mark.parametrize(
    ("architecture", "shapes", "message"),
    [
        ("llama", {"blk.0.ffn_up.scale": (1,)}, "the tensor blk.0.ffn_up.scale, for which"),
        ("llama", {"blk.0.attn_q_norm.weight": (4,), "cls.weight": (8,)}, "blk.0.attn_q_norm.weight and 1 more"),
        ("llama", {"blk.1.attn_norm.weight": (8,)}, "the tensor blk.1.attn_norm.weight"),
        ("llama", {"blk.0.attn_norm.bias": (8,)}, "the tensor blk.0.attn_norm.bias"),
        ("qwen3moe", {"blk.0.ffn_down_exps.bias": (2, 8)}, "the tensor blk.0.ffn_down_exps.bias"),
        ("gpt2", {"rope_freqs.weight": (2,)}, "has rope_freqs.weight, but its architecture has no RoPE"),
        ("llama", {"blk.0.attn_q.bias": (8,)}, "no tensor blk.0.attn_k.bias"),
        ("llama", {"token_embd.weight": None}, "no tensor token_embd.weight"),
        ("llama", {"blk.0.ffn_gate.weight": None}, "no tensor blk.0.ffn_gate.weight"),
        ("gpt2", {"blk.0.ffn_up.bias": None}, "no tensor blk.0.ffn_up.bias"),
        ("llama", {"blk.0.attn_k.weight": (8, 8)}, "blk.0.attn_k, or its bias, does not have the 4 rows"),
        ("llama", {"blk.0.ffn_down.weight": (4, 8)}, "blk.0.ffn_down.weight is F32 of the shape (4, 8)"),
        ("llama", {"output.weight": (4, 8)}, "output.weight has 4 rows"),
        ("smollm3", {"blk.0.ffn_gate.weight": (2, 8), "blk.0.ffn_up.weight": (6, 8)}, "has 2 + 6 rows"),
        ("qwen3moe", {"blk.0.attn_q.weight": (4, 8), "blk.0.attn_k.weight": (8, 8)}, "implies 8 + 4 + 4"),
        ("qwen3moe", {"blk.0.ffn_down_exps.weight": (3, 8, 4)}, "implies 2 x N x 4"),
        ("deepseek2", {"blk.0.exp_probs_b.bias": None}, "a softmax router, as DeepSeek-V2 has"),
        ("deepseek2", {"blk.0.attn_k_b.weight": (2, 4, 5)}, "blk.0.attn_k_b.weight is F32 of the shape (8, 5)"),
        ("gemma4", {"per_layer_token_embd.weight": None}, "no tensor per_layer_token_embd.weight"),
        ("gemma4", {"rope_freqs.weight": None}, "needs 2 numbers in rope_freqs.weight"),
        ("llama", {"rope_freqs.weight": (3,)}, "needs 2 positive numbers in rope_freqs.weight"),
        ("llama", {"rope_freqs.weight": (2, 2)}, "not a short vector of floats"),
    ],
)
def test_a_tensor_that_is_unread_missing_or_misshapen_is_named(opened, architecture, shapes, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        opened(architecture, shapes=shapes)


@pytest.mark.parametrize("factor", [0, -1, math.nan])
def test_rope_factors_must_be_positive(tmp_path, registry, factor):
    (path := tmp_path / "m.gguf").write_bytes(data := model("llama"))
    start = data.index(struct.pack("<f", 1) * 8)
    path.write_bytes(data[:start] + struct.pack("<f", factor) * ((len(data) - start) // 4))
    with pytest.raises(ModelError, match="positive numbers in rope_freqs"):
        registry.checkpoint(str(path))


def test_the_older_key_of_linear_scaling_slows_rope_with_or_without_factors(opened):
    for shapes in ({}, {"rope_freqs.weight": None}):
        rotary = opened("llama", {"rope.scale_linear": 4.0}, shapes).spec.attention.rotary
        assert (rotary.frequencies, rotary.magnitude) == (pytest.approx((1 / 4, 0.1 / 4)), 1)


def test_yarns_unclear_factor_is_not_applied_and_that_is_said(opened, caplog):
    assert opened("qwen3moe", {"rope.scaling.yarn_attn_factor": 0.875}).spec == opened("qwen3moe").spec
    assert "yarn_attn_factor of 0.875" in caplog.text


def test_a_decay_of_the_wrong_sign_is_read_without_a_warning(opened):
    assert np.isnan(opened("qwen35moe").weights.read("decay_log", 0).weight).all()


def test_restating_ollamas_keys_leaves_the_mark_by_which_its_gemma_gets_a_template(opened, tmp_path):
    assert opened("gemma3").spec.local_attention.rotary.frequencies == pytest.approx((1, 10**-0.5))
    assert "<start_of_turn>" in str(open_model(str(tmp_path / "m.gguf")).tokenizer_config)
