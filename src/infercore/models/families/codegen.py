"""CodeGen: attention and MLP side by side, with rotary positions on part of each head."""

import numpy as np

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.families.activations import ACTIVATIONS
from infercore.models.layers import MlpSpec
from infercore.models.mixers import AttentionSpec
from infercore.models.names import Stored, WeightNames
from infercore.models.rope import read_rotary, rope_settings
from infercore.models.spec import DecoderSpec, NormSpec

_GROUPS = 4  # it was trained on that many devices, and its fused projection still has a part for each


def read(config: Config) -> DecoderSpec:
    config.require("scale_attn_weights", True)
    config.require("tie_word_embeddings", False)
    config.require(
        "auto_map", None
    )  # CodeGen2 has this model_type, but code of its own that reads the weights otherwise
    hidden_size, heads, rotated = config.count("n_embd"), config.count("n_head"), config.count("rotary_dim", 64)
    if hidden_size % heads or heads % _GROUPS or rotated % 2 or rotated > (head_dim := hidden_size // heads):
        raise ModelError(
            f"config.json's n_embd {hidden_size}, n_head {heads} and rotary_dim {rotated} do not fit together."
        )
    layer = "transformer.h.{layer}"
    rotary = read_rotary(rope_settings(Config({})), rotated)
    return DecoderSpec(
        n_layers=config.count("n_layer"),
        hidden_size=hidden_size,
        vocab_size=config.count("vocab_size"),
        context_length=config.count("n_positions", 2048),
        norm=NormSpec("layer", config.number("layer_norm_epsilon", 1e-5)),
        attention=AttentionSpec(heads=heads, kv_heads=heads, head_dim=head_dim, scale=head_dim**-0.5, rotary=rotary),
        mlp=MlpSpec(
            size=config.count("n_inner", 4 * hidden_size),
            activation=config.choice("activation_function", ACTIVATIONS, "gelu_new"),
            gated=False,
        ),
        names=WeightNames(
            embedding=Stored("transformer.wte"),
            attention_norm=Stored(f"{layer}.ln_1", bias=True),
            qkv=(Stored(f"{layer}.attn.qkv_proj", order=_qkv_order(heads, head_dim, rotated)),),
            attention_out=Stored(f"{layer}.attn.out_proj"),
            mlp_norm=None,
            mlp_in=(Stored(f"{layer}.mlp.fc_in", bias=True),),
            mlp_out=Stored(f"{layer}.mlp.fc_out", bias=True),
            final_norm=Stored("transformer.ln_f", bias=True),
            head=Stored("lm_head", bias=True),
        ),
    )


def _qkv_order(heads: int, head_dim: int, rotated: int) -> tuple[int, ...]:
    """Each group stores its queries, values and keys, and turns neighbouring dimensions together.

    A score is the same for any order of a head's dimensions, so the pairs are moved apart in queries and keys alike.
    """
    queries, values, keys = np.arange(3 * heads * head_dim).reshape(_GROUPS, 3, -1).swapaxes(0, 1).reshape(3, heads, -1)
    apart = [*range(0, rotated, 2), *range(1, rotated, 2), *range(rotated, head_dim)]
    return tuple(np.concatenate([queries[:, apart], keys[:, apart], values], axis=None).tolist())
