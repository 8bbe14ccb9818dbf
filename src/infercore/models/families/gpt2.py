"""GPT-2: learned positions, layer norms, biases everywhere, and matrices stored transposed."""

from infercore.models.config import Config
from infercore.models.families.activations import ACTIVATIONS
from infercore.models.layers import MlpSpec
from infercore.models.mixers import AttentionSpec
from infercore.models.names import Stored, WeightNames
from infercore.models.spec import DecoderSpec, NormSpec


def read(config: Config) -> DecoderSpec:
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    hidden_size, heads = config.count("n_embd"), config.count("n_head")
    head_dim = hidden_size // heads
    scale = head_dim**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    embedding = Stored("transformer.wte")
    layer = "transformer.h.{layer}"
    return DecoderSpec(
        n_layers=config.count("n_layer"),
        hidden_size=hidden_size,
        vocab_size=config.count("vocab_size"),
        context_length=config.count("n_positions", 1024),
        norm=NormSpec("layer", config.number("layer_norm_epsilon", 1e-5)),
        attention=AttentionSpec(heads=heads, kv_heads=heads, head_dim=head_dim, scale=scale),
        mlp=MlpSpec(
            size=config.count("n_inner", 4 * hidden_size),
            activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
            gated=False,
        ),
        names=WeightNames(
            embedding=embedding,
            positions=Stored("transformer.wpe"),
            attention_norm=Stored(f"{layer}.ln_1", bias=True),
            qkv=(Stored(f"{layer}.attn.c_attn", bias=True, transposed=True),),
            attention_out=Stored(f"{layer}.attn.c_proj", bias=True, transposed=True),
            mlp_norm=Stored(f"{layer}.ln_2", bias=True),
            mlp_in=(Stored(f"{layer}.mlp.c_fc", bias=True, transposed=True),),
            mlp_out=Stored(f"{layer}.mlp.c_proj", bias=True, transposed=True),
            final_norm=Stored("transformer.ln_f", bias=True),
            head=embedding if config.flag("tie_word_embeddings", True) else Stored("lm_head"),
            optional_prefix="transformer.",
        ),
    )
