import json
import os

import ml_dtypes
import numpy as np
import pytest

from infercore import ModelError
from infercore.models import Checkpoint
from tests.support.checkpoints import EOS, edit_json, write_checkpoint
from tests.support.families import CASES


def opened(folder, **options):
    return Checkpoint(str(write_checkpoint(folder, **options)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_single_and_indexed_files_give_the_same_weights(tmp_path, dtype):
    single, indexed = opened(tmp_path / "a b", dtype=dtype), opened(tmp_path / "c", dtype=dtype, indexed=True)
    for name, affine in single.weights.layer(2).items():
        assert affine.weight.dtype == dtype
        assert np.array_equal(affine.weight, indexed.weights.layer(2)[name].weight)


def test_a_layer_needs_only_its_own_file(tmp_path):
    checkpoint = opened(tmp_path, indexed=True)
    for name in ("ends", "layer0", "layer1", "layer3"):
        (tmp_path / f"{name}.safetensors").unlink()
    assert checkpoint.weights.layer(2)["qkv"].weight.shape == (128, 64)


@pytest.mark.parametrize("kept", [0, 5, 500, -1])
def test_a_truncated_file_is_named(tmp_path, kept):
    checkpoint, path = opened(tmp_path), tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated"):
        checkpoint.weights.embedding()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'.*gpt2, .*llama"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": None}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "3 key and value heads"),
        ({"hidden_act": "mish"}, "mish"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "short_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"model_type": "mistral", "layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"intermediate_size": 32}, r"gate_proj.*config\.json implies"),
        ({"attention_bias": True}, r"no tensor .*q_proj\.bias"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, changes, named):
    edit_json(write_checkpoint(tmp_path) / "config.json", **changes)
    with pytest.raises(ModelError, match=named):
        Checkpoint(str(tmp_path)).weights.layer(0)


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_theta": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 100.0}},
    ],
)
def test_rotary_scaling_applies_in_every_spelling(tmp_path, spelling):
    frequencies = opened(tmp_path, **spelling).spec.attention.rotary.frequencies
    assert frequencies == pytest.approx([100 ** (-i / 8) / 4 for i in range(8)])


def test_every_listed_end_token_counts(tmp_path):
    edit_json(write_checkpoint(tmp_path) / "generation_config.json", eos_token_id=[5, 9])
    assert Checkpoint(str(tmp_path)).tokenizer.eos_token_ids == {5, 9, EOS}


@pytest.mark.parametrize("listed", [None, []])
def test_the_configs_end_tokens_count_where_the_generation_config_has_none(tmp_path, listed):
    edit_json(write_checkpoint(tmp_path, eos_token_id=[5, 9]) / "generation_config.json", eos_token_id=listed)
    assert Checkpoint(str(tmp_path)).end_ids == [5, 9]


def test_files_saved_with_a_byte_order_mark_are_read(tmp_path):
    for path in write_checkpoint(tmp_path).glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert Checkpoint(str(tmp_path)).tokenizer.eos_token_ids == {EOS}


def test_the_revision_follows_the_weights_even_if_size_and_time_do_not(tmp_path):
    before = opened(tmp_path).revision
    assert Checkpoint(str(tmp_path)).revision == before
    times = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    write_checkpoint(tmp_path, seed=1)
    for path, time in times.items():
        os.utime(path, ns=(time, time))
    assert Checkpoint(str(tmp_path)).revision != before


def test_without_its_plugin_gguf_is_refused_with_how_to_get_that(tmp_path):
    (tmp_path / "model.Q4_0.gguf").touch()
    for model in (tmp_path / "model.Q4_0.gguf", "org/name-GGUF:Q4_K_M", "ollama:name:tag"):
        with pytest.raises(ModelError, match=r'needs the GGUF plugin.*"\.\[gguf\]"'):
            Checkpoint(str(model))


def test_a_folder_of_gguf_files_says_how_to_name_one(tmp_path):
    (tmp_path / "model.Q4_0.gguf").touch()
    with pytest.raises(ModelError, match=r"as in --model \S+/model\.Q4_0\.gguf\. It has: model\.Q4_0\.gguf\.$"):
        Checkpoint(str(tmp_path))


def test_a_path_that_is_no_model_says_so(tmp_path):
    with pytest.raises(ModelError, match=r"no config\.json"):
        Checkpoint(str(tmp_path))
    with pytest.raises(ModelError, match="is not a folder"):
        Checkpoint(str(tmp_path / "missing"))


def test_a_multimodal_model_may_state_its_dtype_and_end_token_only_for_its_text(tmp_path):
    text = CASES["qwen3_5 text"]["text_config"] | {"dtype": "bfloat16", "eos_token_id": 9}
    edit_json(tmp_path / "config.json", model_type="qwen3_5", text_config=text)
    checkpoint = Checkpoint(str(tmp_path), random_weights=True)
    assert (checkpoint.dtype, checkpoint.end_ids) == ("bfloat16", [9])


def test_a_shape_that_no_array_can_have_is_damage(tmp_path):
    data = (path := write_checkpoint(tmp_path) / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header["model.norm.weight"]["shape"] += [1] * 80
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        Checkpoint(str(tmp_path)).weights.head()
