"""Qwen2 and 2.5: a Llama with biases on the query, key and value, and perhaps a window on its later layers."""

from dataclasses import replace

from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import with_window
from infercore.models.spec import DecoderSpec


def read(config: Config) -> DecoderSpec:
    spec = read_unbiased(config.with_values(attention_bias=False))
    return replace(spec, names=replace(spec.names, qkv=tuple(replace(part, bias=True) for part in spec.names.qkv)))


def read_unbiased(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=32, max_position_embeddings=32_768, sliding_window=4096)
    if not config.flag("use_sliding_window", False):
        config = config.with_values(sliding_window=None)
    first_local = config.count("max_window_layers", 28, least=0)
    return with_window(llama.read(config), config, lambda layer: layer >= first_local)
