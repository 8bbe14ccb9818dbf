"""Qwen3: a Qwen2 with norms on its query and key heads, in place of the biases."""

from infercore.models.config import Config
from infercore.models.families import qwen2
from infercore.models.families.variations import with_head_norms
from infercore.models.spec import DecoderSpec


def read(config: Config) -> DecoderSpec:
    return with_head_norms(qwen2.read_unbiased(config.with_defaults(head_dim=128)))
