"""Restates the metadata of `deepseek2`, the architecture of DeepSeek-V3 and GLM-4.7-Flash."""

from collections.abc import Container

from infercore import ModelError
from infercore_gguf import sizes
from infercore_gguf.metadata import Metadata
from infercore_gguf.rope import Factors, read_mscale, read_rope
from infercore_gguf.sizes import Options

_SOFTMAX, _SIGMOID = 1, 2
_MOST_RANK = 2**14


def deepseek2(metadata: Metadata, config: Options, tensors: Container[str], factors: Factors) -> Options:
    return _experts(metadata, config, tensors) | _latent_attention(metadata, config, factors)


def _latent_attention(metadata: Metadata, config: Options, factors: Factors) -> Options:
    """Newer files give the plain keys the sizes of the latent cache, and have a head's under `_mla`."""
    heads, suffix = config["num_attention_heads"], "_mla" * ("{arch}.attention.key_length_mla" in metadata)
    for implied in ("head_count_kv", "key_length", "value_length"):
        metadata.count(f"{{arch}}.attention.{implied}", sizes.MOST_MIXER_WIDTH, 1)
    key_dim = sizes.read_head_dim(metadata, f"{{arch}}.attention.key_length{suffix}", heads, least=3)
    rope_dim = metadata.count("{arch}.rope.dimension_count", key_dim - 1, least=2)
    rope = read_rope(metadata, factors, rope_dim, config["max_position_embeddings"], in_part=False)
    if mscale := 10 * read_mscale(metadata, rope):  # for this architecture the converter writes a tenth
        rope |= {"mscale": mscale, "mscale_all_dim": mscale}
    return {
        "q_lora_rank": metadata.count("{arch}.attention.q_lora_rank", _MOST_RANK, 0, least=0),
        "kv_lora_rank": metadata.count("{arch}.attention.kv_lora_rank", _MOST_RANK),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": key_dim - rope_dim,
        "v_head_dim": sizes.read_head_dim(metadata, f"{{arch}}.attention.value_length{suffix}", heads),
        "rms_norm_eps": sizes.read_epsilon(metadata),
        "rope_parameters": rope,
    }


def _experts(metadata: Metadata, config: Options, tensors: Container[str]) -> Options:
    """GLM's configs, like all that `transformers` saves, name no scoring. Only a sigmoid router has a bias."""
    layers = config["num_hidden_layers"]
    usual = _SIGMOID if f"blk.{layers - 1}.exp_probs_b.bias" in tensors else _SOFTMAX
    if (scoring := metadata.get("{arch}.expert_gating_func", int, usual)) != _SIGMOID:
        found = "a softmax router, as DeepSeek-V2 has" if scoring == _SOFTMAX else f"the expert_gating_func {scoring}"
        raise ModelError(
            f"{metadata.file} has {found}. Of deepseek2, infercore supports the models with a sigmoid router, "
            "such as DeepSeek-V3 and GLM-4.7-Flash."
        )
    count, chosen = sizes.read_router(metadata)
    groups = metadata.count("{arch}.expert_group_count", count, 1, least=0) or 1
    return {
        "first_k_dense_replace": metadata.count("{arch}.leading_dense_block_count", layers, 0, least=0),
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": metadata.count("{arch}.expert_feed_forward_length", sizes.MOST_WIDTH),
        "n_shared_experts": metadata.count("{arch}.expert_shared_count", count),
        "n_group": groups,
        "topk_group": metadata.count("{arch}.expert_group_used_count", groups, groups, least=0) or groups,
        "norm_topk_prob": metadata.get("{arch}.expert_weights_norm", bool, False),
        "routed_scaling_factor": metadata.number("{arch}.expert_weights_scale", 0, 1e6, 1.0) or 1.0,
    }
