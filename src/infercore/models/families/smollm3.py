"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from dataclasses import replace

from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import per_layer, with_window
from infercore.models.spec import DecoderSpec


def read(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=4, max_position_embeddings=32_768, rope_theta=2e6, tie_word_embeddings=True
    )
    spec, period = llama.read(config), config.count("no_rope_layer_interval", 4)
    # Despite its name, the list has a 1 for each layer that has RoPE.
    has_rope = per_layer(config, "no_rope_layers", spec.n_layers, {0: False, 1: True}, lambda i: (i + 1) % period > 0)
    if config.flag("use_sliding_window", False):
        spec = with_window(spec, config, lambda layer: not has_rope[layer])
    return spec.with_layers(
        layer if has_rope[index] else replace(layer, mixer=replace(spec.attention_of(index), rotary=None))
        for index, layer in enumerate(spec.layers)
    )
