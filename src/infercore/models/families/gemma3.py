"""Gemma 3's text: mostly local layers with RoPE of their own, and norms nearly everywhere."""

from dataclasses import replace

from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import (
    changed,
    text_part,
    with_gains_less_one,
    with_head_norms,
    with_post_norms,
    with_window,
)
from infercore.models.names import MATRICES, NORMS
from infercore.models.rope import read_rotary, rope_settings
from infercore.models.spec import DecoderSpec

# Published configs leave these out.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def read(config: Config) -> DecoderSpec:
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        config.require(name, None)
    config.require("use_bidirectional_attention", False)
    config, ropes = config.with_defaults(**_DEFAULTS), config.section("rope_parameters") or Config({})
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    spec = llama.read(config.with_values(rope_parameters=ropes.get("full_attention"), hidden_act=activation))
    spec = replace(spec, attention=replace(spec.attention, scale=config.number("query_pre_attn_scalar", 256) ** -0.5))
    period = config.count("sliding_window_pattern", 6)
    spec = with_head_norms(with_window(spec, config, lambda layer: (layer + 1) % period > 0))
    local = Config(
        {"rope_parameters": ropes.get("sliding_attention"), "rope_theta": config.get("rope_local_base_freq")}
    )
    rotary = read_rotary(rope_settings(local), spec.attention.head_dim)
    local_attention = spec.local_attention and replace(spec.local_attention, rotary=rotary)
    spec = replace(spec, embedding_scale=spec.hidden_size**0.5, local_attention=local_attention)
    return with_gains_less_one(with_post_norms(spec))


def read_text_part(config: Config) -> DecoderSpec:
    """The larger models come with a part for images."""
    spec, every = read(text_part(config, is_tied=True)), ("embedding", *NORMS, *MATRICES, "final_norm", "head")
    return replace(
        spec, names=changed(spec.names, every, lambda part: replace(part, name=f"language_model.{part.name}"))
    )
