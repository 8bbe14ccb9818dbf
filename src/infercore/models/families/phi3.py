"""Phi-3: a Llama whose projections are stored fused."""

from dataclasses import replace

from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import with_window
from infercore.models.names import Stored
from infercore.models.spec import DecoderSpec


def read(config: Config) -> DecoderSpec:
    for name in ("attention_bias", "mlp_bias"):
        config.require(name, False)
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    if (scaling := config.section("rope_scaling")) and scaling.get("type") in ("su", "yarn"):  # its first names
        config = config.with_values(rope_scaling=config.get("rope_scaling") | {"rope_type": "longrope"})
    spec, layer = with_window(llama.read(config, turns_in_part=True), config), "model.layers.{layer}"
    qkv, mlp_in = Stored(f"{layer}.self_attn.qkv_proj"), Stored(f"{layer}.mlp.gate_up_proj")
    return replace(spec, names=replace(spec.names, qkv=(qkv,), mlp_in=(mlp_in,)))
