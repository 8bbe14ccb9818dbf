"""Llama and its descendants, such as SmolLM2."""

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.families.activations import ACTIVATIONS
from infercore.models.layers import MlpSpec
from infercore.models.mixers import AttentionSpec
from infercore.models.names import Stored, WeightNames
from infercore.models.rope import read_long_context, read_rotary, rope_settings, usable_context
from infercore.models.spec import DecoderSpec, NormSpec


def read(config: Config, *, turns_in_part: bool = False) -> DecoderSpec:
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", hidden_size // heads)
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise ModelError(f"config.json has {heads} attention heads, which {kv_heads} key and value heads cannot share.")
    config.require("rope_interleaved", False)
    config.require("is_causal", True)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    rope, stated = rope_settings(config), config.count("max_position_embeddings", 2048)
    if not turns_in_part:
        rope.require("partial_rotary_factor", 1)
    embedding = Stored("model.embed_tokens")
    layer = "model.layers.{layer}"
    return DecoderSpec(
        n_layers=config.count("num_hidden_layers"),
        hidden_size=hidden_size,
        vocab_size=config.count("vocab_size"),
        context_length=usable_context(rope, stated),
        long_context=read_long_context(rope, head_dim, stated),
        norm=NormSpec("rms", config.number("rms_norm_eps", 1e-6)),
        attention=AttentionSpec(
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=head_dim**-0.5,
            rotary=read_rotary(rope, head_dim),
        ),
        mlp=MlpSpec(
            size=config.count("intermediate_size"),
            activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
            gated=True,
        ),
        names=WeightNames(
            embedding=embedding,
            attention_norm=Stored(f"{layer}.input_layernorm"),
            qkv=tuple(Stored(f"{layer}.self_attn.{part}_proj", attention_bias) for part in "qkv"),
            attention_out=Stored(f"{layer}.self_attn.o_proj", attention_bias),
            mlp_norm=Stored(f"{layer}.post_attention_layernorm"),
            mlp_in=(Stored(f"{layer}.mlp.gate_proj", mlp_bias), Stored(f"{layer}.mlp.up_proj", mlp_bias)),
            mlp_out=Stored(f"{layer}.mlp.down_proj", mlp_bias),
            final_norm=Stored("model.norm"),
            head=embedding if config.flag("tie_word_embeddings", False) else Stored("lm_head"),
            optional_prefix="model.",
        ),
    )
