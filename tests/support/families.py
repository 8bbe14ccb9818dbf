"""The families, each with tiny configs that use its options. The tests and the docs' table both come from this list."""

import copy
from dataclasses import dataclass

from infercore.testing.checkpoint import HYBRID
from tests.support.checkpoints import BOS, EOS, LLAMA, VOCABULARY, write_tokenizer

ENGINES = ("native", "onnx", "torch", "mlx")


@dataclass(frozen=True)
class Family:
    """`configs` are changes to `base`, by what they try."""

    covers: str
    base: dict
    configs: dict
    real_weights: str = "No"
    engines: tuple = ENGINES


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_SHORT = {"original_max_position_embeddings": 32}
_MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
_LIKE_LLAMA = {name: value for name, value in LLAMA.items() if name != "model_type"} | {"pad_token_id": None}
_UNTIED = _LIKE_LLAMA | {"tie_word_embeddings": False}
_LIKE_GPT2 = {"n_embd": 64, "n_head": 4, "n_layer": 4, "vocab_size": VOCABULARY, "eos_token_id": EOS}
_WINDOW = {"sliding_window": 24}
_QWEN_WINDOW = _WINDOW | {"use_sliding_window": True, "max_window_layers": 2}
_FACTORS = {"short_factor": [1 + i / 4 for i in range(8)], "long_factor": [9.0] * 8}
_GEMMA = _LIKE_LLAMA | _WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window_pattern": 3}
_GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_IMAGES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
}
_HYBRID = _LIKE_LLAMA | HYBRID | {"head_dim": 32, "full_attention_interval": 3, "linear_value_head_dim": 24}
_HYBRID_MOE = _HYBRID | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID_MOE |= {"shared_expert_intermediate_size": 48}
del _HYBRID["model_type"], _HYBRID_MOE["model_type"], _HYBRID_MOE["intermediate_size"]
_QWEN_IMAGES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
_QWEN_IMAGES |= {"num_position_embeddings": 4, "patch_size": 2}
_GEMMA4 = _LIKE_LLAMA | _WINDOW | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 4.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "pad_token_id": 0}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_DENSE = _GEMMA4 | _KEYS_AS_VALUES | {"hidden_size_per_layer_input": 0}
_GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_SMALL = _GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA4_SMALL |= {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_SMALL |= {"layer_types": ["sliding_attention", "full_attention"] * 3}
_GEMMA4_IMAGES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
_GEMMA4_IMAGES |= {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "position_embedding_size": 4}
_LATENT = _UNTIED | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "moe_intermediate_size": 32}
_LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24, "n_routed_experts": 12}
_LATENT |= {"num_experts_per_tok": 3}
_MINISTRAL = _UNTIED | {"head_dim": 32} | _rope("yarn", factor=64.0, llama_4_scaling_beta=0.2, **_MSCALES, **_SHORT)
_BUT_ONNX = ("native", "torch", "mlx")

FAMILIES = {
    "llama": Family(
        "Llama 2 and 3.x, and SmolLM2, with `linear`, `llama3` or `yarn` RoPE scaling",
        _LIKE_LLAMA,
        {
            "tied": {},
            "untied with biases": {"tie_word_embeddings": False, "attention_bias": True, "mlp_bias": True},
            "wide heads": {"head_dim": 32, "num_key_value_heads": 1, "hidden_act": "gelu"},
            "linear": _rope("linear", factor=4.0),
            "llama3": _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT),
            "yarn": _rope("yarn", factor=64.0, **_SHORT),
            "yarn tuned": _rope(
                "yarn", factor=64.0, beta_fast=4.0, truncate=False, mscale=2.0, mscale_all_dim=0.5, **_SHORT
            ),
        },
        "SmolLM2-135M-Instruct",
    ),
    "mistral": Family(
        "Mistral, with its sliding window", _UNTIED, {"window": _WINDOW, "no window": {"sliding_window": None}}
    ),
    "qwen2": Family("Qwen2 and 2.5", _LIKE_LLAMA, {"plain": _WINDOW, "window": _QWEN_WINDOW}),
    "qwen3": Family("Qwen3", _UNTIED | {"head_dim": 32}, {"plain": {}, "yarn": _rope("yarn", factor=64.0, **_SHORT)}),
    "phi3": Family(
        "Phi-3, 3.5 and 4-mini",
        _UNTIED,
        {
            "window": _WINDOW,
            "partial longrope": {"hidden_size": 128, "original_max_position_embeddings": 128}
            | _rope("longrope", partial_rotary_factor=0.5, **_FACTORS),
            "long context": {"original_max_position_embeddings": 32} | _WINDOW | _rope("longrope", **_FACTORS),
        },
    ),
    "gemma3_text": Family("Gemma 3 270M and 1B", _GEMMA, {"plain": {}, "scaled": {"rope_parameters": _GEMMA_ROPES}}),
    "gemma3": Family(
        "The text of the larger Gemma 3 models",
        {"text_config": _GEMMA, "vision_config": _IMAGES, "mm_tokens_per_image": 4, "eos_token_id": EOS},
        {"text": {}, "untied": {"tie_word_embeddings": False}},
    ),
    "gpt2": Family(
        "GPT-2",
        _LIKE_GPT2,
        {"plain": {}, "unscaled": {"scale_attn_weights": False, "n_inner": 80, "activation_function": "relu"}},
        "distilgpt2, on all but mlx",
    ),
    "codegen": Family(
        "CodeGen", _LIKE_GPT2 | {"n_embd": 256, "n_head": 8, "n_inner": 64}, {"partial": {"rotary_dim": 16}}
    ),
    "mixtral": Family("Mixtral", _UNTIED | {"num_local_experts": 4}, {"window": _WINDOW}),
    "qwen3_moe": Family(
        "Qwen3's MoE models",
        _UNTIED | {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
        {"plain": {}, "renormalised": {"norm_topk_prob": True, "head_dim": 32} | _QWEN_WINDOW},
    ),
    "smollm3": Family(
        "SmolLM3",
        _LIKE_LLAMA,
        {"plain": {}, "window": _WINDOW | {"use_sliding_window": True, "no_rope_layers": [0, 1, 1, 0]}},
        "SmolLM3-3B, on all but mlx",
    ),
    "qwen3_5": Family(
        "The text of Qwen3.5 and 3.6",
        {"text_config": _HYBRID, "vision_config": _QWEN_IMAGES},
        {"text": {}},
        engines=_BUT_ONNX,
    ),
    "qwen3_5_text": Family(
        "The same, saved without the part for images",
        _HYBRID,
        {
            "plain": {},
            "unshared heads": {"linear_num_key_heads": 4, "linear_conv_kernel_dim": 3, "attention_bias": True},
        },
        engines=_BUT_ONNX,
    ),
    "qwen3_5_moe": Family(
        "The text of their MoE models, with fused or separate experts",
        {"text_config": _HYBRID_MOE, "vision_config": _QWEN_IMAGES},
        {"fused": {}},
        engines=_BUT_ONNX,
    ),
    "qwen3_5_moe_text": Family(
        "The same, saved without the part for images", _HYBRID_MOE, {"separate": {}}, engines=_BUT_ONNX
    ),
    "gemma4": Family(
        "The text of Gemma 4: dense, MoE, and E2B and E4B with per-layer inputs and shared KV layers",
        {"vision_config": _GEMMA4_IMAGES, "eos_token_id": EOS},
        {"small": {"text_config": _GEMMA4_SMALL}, "moe": {"text_config": _GEMMA4_DENSE | _GEMMA4_MOE}},
    ),
    "gemma4_text": Family("The same, saved without the parts for images and sound", _GEMMA4_DENSE, {"dense": {}}),
    "gemma4_unified": Family(
        "The text of Gemma 4's unified models",
        {"text_config": _GEMMA4 | _KEYS_AS_VALUES, "eos_token_id": EOS},
        {"text": {}},
    ),
    "gemma4_unified_text": Family("The same, saved alone", _GEMMA4, {"untied": {"tie_word_embeddings": False}}),
    "gpt_oss": Family(
        "gpt-oss-20b and 120b",
        _UNTIED | _WINDOW | {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2},
        {"yarn": _rope("yarn", factor=64.0, truncate=False, **_SHORT)},
    ),
    "deepseek_v3": Family(
        "DeepSeek-V3 and R1",
        _LATENT | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1},
        {
            "yarn": _rope("yarn", factor=64.0, **_MSCALES, **_SHORT),
            "whole queries": {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2},
        },
    ),
    "glm4_moe_lite": Family("GLM-4.7-Flash", _LATENT, {"plain": {}}),
    "ministral3": Family("Ministral 3, saved without the part for images", _MINISTRAL, {"window": _WINDOW}),
    "mistral3": Family(
        "The text of Ministral 3 and Mistral Small 3",
        {"vision_config": _IMAGES | {"model_type": "pixtral", "head_dim": 16}, "eos_token_id": EOS},
        {
            "ministral": {"text_config": _MINISTRAL | {"model_type": "ministral3", "tie_word_embeddings": True}},
            "mistral": {"text_config": _UNTIED | {"model_type": "mistral"}, "tie_word_embeddings": False},
        },
    ),
}
CASES = {
    f"{name} {case}": {"model_type": name, **family.base, **changes}
    for name, family in FAMILIES.items()
    for case, changes in family.configs.items()
}


def table():
    rows = [
        f"| `{name}` | {each.covers} | {', '.join(each.engines)} | {each.real_weights} |"
        for name, each in FAMILIES.items()
    ]
    return "\n".join(["| `model_type` | Covers | Engines | Also run on real weights |", "|---|---|---|---|", *rows])


def save_random(folder, config):
    """Have `transformers` save a model, and return it. The weights are so large that a missing bias or gain shows."""
    import torch
    from transformers import AutoConfig

    torch.manual_seed(0)
    kind = config["model_type"]
    network = auto_class(kind).from_config(AutoConfig.for_model(**copy.deepcopy(config), bos_token_id=BOS)).eval()
    for name, parameter in network.named_parameters():
        torch.nn.init.normal_(parameter, *_distribution(kind, name, parameter.shape))
    for name, buffer in network.named_buffers():
        if name.endswith(("layer_scalar", "e_score_correction_bias")):
            torch.nn.init.normal_(buffer, float("scalar" in name), 0.2)
    network.save_pretrained(folder, max_shard_size="200KB", save_original_format=kind != "qwen3_5_moe")
    write_tokenizer(folder)
    return network


def _distribution(kind, name, shape):
    """A parameter's mean and deviation."""
    deviation = 0.2 if shape[-1] <= 96 else 0.1
    if name.endswith("A_log"):
        return -3.0, deviation
    if name.endswith(("sinks", "gate_up_proj_bias")):  # so that sinks weigh, and gpt-oss's clamps are reached
        return 0.0, 3.0
    if kind.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):  # its scores are not scaled
        return 0.5, deviation
    is_less_one = "gemma3" in kind or (kind.startswith("qwen3_5") and "linear_attn" not in name)
    return float(len(shape) == 1 and name.endswith(("weight", "scale")) and not is_less_one), deviation


def auto_class(model_type):
    """`AutoModelForCausalLM` would make only the text model of these, and not the wrapper that is published."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    is_wrapper = model_type in ("qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_unified", "mistral3")
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM
