"""Mistral: a Llama that may have a sliding window."""

from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import with_window
from infercore.models.spec import DecoderSpec


def read(config: Config) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, max_position_embeddings=131_072, sliding_window=4096)
    return with_window(llama.read(config), config)
