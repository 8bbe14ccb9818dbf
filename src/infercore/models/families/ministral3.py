"""Ministral 3: a Mistral whose queries grow beyond the original context."""

from dataclasses import replace

from infercore.models.config import Config
from infercore.models.families import llama, mistral
from infercore.models.families.variations import text_part, with_window, wrapped
from infercore.models.rope import QueryScaling, rope_settings
from infercore.models.spec import DecoderSpec

_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5}
_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384}
_ROPE |= {"mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}


def read(config: Config) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS).with_values(rope_parameters=config.get("rope_parameters", _ROPE))
    spec, rope = llama.read(config), rope_settings(config)
    if rope.get("llama_4_scaling_beta"):
        scaling = QueryScaling(rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings"))
        spec = replace(spec, attention=replace(spec.attention, query_scaling=scaling))
    return with_window(spec, config)


def read_text_part(config: Config) -> DecoderSpec:
    """`mistral3` puts a part for images beside either kind of text model."""
    text = text_part(config)
    return wrapped(text.choice("model_type", {"mistral": mistral.read, "ministral3": read}, "mistral")(text))
