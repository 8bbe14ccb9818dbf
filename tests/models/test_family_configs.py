"""Configs as they are published, which leave out much that `transformers` would save."""

import json

import pytest

from infercore import LLM, ConfigError, ModelError
from infercore.models import Checkpoint
from tests.support.families import CASES

SMALL_GEMMA = {"model_type": "gemma4_text", **CASES["gemma4 small"]["text_config"]}


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(folder), random_weights=True).spec


@pytest.mark.parametrize(("stated", "is_tied"), [({}, False), ({"tie_word_embeddings": True}, True)])
def test_the_lm_head_of_mistral3_is_tied_only_if_its_config_says_so(tmp_path, stated, is_tied):
    text = {name: value for name, value in CASES["ministral3 window"].items() if name != "tie_word_embeddings"}
    names = spec_of(tmp_path, {"model_type": "mistral3", "text_config": text | stated}).names
    assert (names.head == names.embedding) == is_tied


def test_gemma_4_has_the_sizes_of_its_global_layers_in_either_spelling(tmp_path):
    published = spec_of(tmp_path, CASES["gemma4_text dense"])
    assert [(each.mixer.kv_heads, each.mixer.head_dim) for each in published.layers] == [(2, 16), (1, 32)] * 2
    own = {"head_dim": 32, "num_key_value_heads": 1}
    saved = CASES["gemma4_text dense"] | {"global_head_dim": None, "per_layer_config": {"1": own, "03": own}}
    assert spec_of(tmp_path, saved) == published


def test_a_split_cannot_part_layers_from_the_cache_that_they_read(tmp_path):
    assert [each.mixer.kv_source for each in spec_of(tmp_path, SMALL_GEMMA).layers] == [None] * 4 + [2, 3]
    with pytest.raises(ConfigError, match="cannot begin at layer 4, since layers 2 to 5 must be in one stage"):
        LLM(tmp_path, random_weights=True, split=[4, 2])


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (SMALL_GEMMA | {"num_kv_shared_layers": 5}, "num_kv_shared_layers 5"),
        (SMALL_GEMMA | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (SMALL_GEMMA | {"vocab_size_per_layer_input": 7}, "vocab_size_per_layer_input"),
        (SMALL_GEMMA | {"per_layer_config": [1]}, "per_layer_config"),
        (SMALL_GEMMA | {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window"),
        (SMALL_GEMMA | {"enable_moe_block": True}, "moe_intermediate_size"),
        (CASES["gpt_oss yarn"] | {"swiglu_limit": 5.0}, "swiglu_limit"),
        (CASES["deepseek_v3 yarn"] | {"n_group": 5}, "n_group 5"),
        (CASES["deepseek_v3 yarn"] | {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group 1"),
        (CASES["deepseek_v3 yarn"] | {"scoring_func": "softmax"}, "scoring_func"),
        (CASES["glm4_moe_lite plain"] | {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(tmp_path, config, named):
    with pytest.raises(ModelError, match=named):
        spec_of(tmp_path, config)


def test_a_quantised_checkpoint_that_names_no_dtype_is_not_taken_for_float32(tmp_path):
    spec_of(tmp_path, CASES["gpt_oss yarn"] | {"quantization_config": {"quant_method": "mxfp4"}})
    assert Checkpoint(str(tmp_path), random_weights=True).dtype == "bfloat16"
