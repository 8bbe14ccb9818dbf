"""Qwen3's mixtures of experts."""

from infercore.models.config import Config
from infercore.models.families import qwen3
from infercore.models.families.variations import with_experts
from infercore.models.layers import ExpertsSpec
from infercore.models.spec import DecoderSpec


def read(config: Config) -> DecoderSpec:
    config.require("decoder_sparse_step", 1)
    config.require("mlp_only_layers", [])
    # Unlike in Qwen3, a window is on every layer, and a head's size follows from the others.
    spec = qwen3.read(config.with_defaults(num_key_value_heads=4, head_dim=None).with_values(max_window_layers=0))
    experts = ExpertsSpec(
        count=config.count("num_experts", config.get("num_local_experts", 128)),
        chosen=config.count("num_experts_per_tok", 8),
        renormalise=config.flag("norm_topk_prob", False),
    )
    size = config.count("moe_intermediate_size", 768)
    return with_experts(spec, experts, size, "mlp", ("gate_proj", "up_proj", "down_proj"))
