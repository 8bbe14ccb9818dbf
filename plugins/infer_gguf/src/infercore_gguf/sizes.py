"""Reads the sizes that many architectures state, within bounds, as a `config.json` has them."""

from collections.abc import Container
from typing import Any, TypeAlias

from infercore import ModelError
from infercore_gguf.metadata import Metadata
from infercore_gguf.rope import MOST_CONTEXT, Factors, read_rope

Options: TypeAlias = dict[str, Any]

# Each is several times that of any published model.
MOST_LAYERS = 512
MOST_HEADS = 1024
MOST_HEAD_DIM = 4096
MOST_MIXER_WIDTH = 2**17
MOST_WIDTH = 2**20
_MOST_EXPERTS = 4096


def require_multiple(metadata: Metadata, key: str, value: int, of_key: str, of: int) -> None:
    if value % of:
        raise ModelError(
            f"{metadata.file} has {value} for {key}, which is no multiple of its {of_key}, {of}. "
            "Fetch or convert it again."
        )


def read_head_dim(metadata: Metadata, key: str, heads: int, default: int | None = None, *, least: int = 1) -> int:
    return metadata.count(key, min(MOST_HEAD_DIM, MOST_MIXER_WIDTH // heads), default, least=least)


def read_epsilon(metadata: Metadata) -> float:
    return metadata.number("{arch}.attention.layer_norm_rms_epsilon", 1e-30, 1)


def like_llama(
    metadata: Metadata, config: Options, _: Container[str], factors: Factors, *, has_partial_rope: bool = False
) -> Options:
    heads, context = config["num_attention_heads"], config["max_position_embeddings"]
    kv_heads = metadata.count("{arch}.attention.head_count_kv", heads, heads)
    require_multiple(metadata, "head_count", heads, "head_count_kv", kv_heads)
    head_dim = read_head_dim(metadata, "{arch}.attention.key_length", heads, config["hidden_size"] // heads)
    metadata.count("{arch}.attention.value_length", head_dim, head_dim, least=head_dim)
    rope = read_rope(metadata, factors, head_dim, context, in_part=has_partial_rope)
    return {
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": read_epsilon(metadata),
        "rope_parameters": rope,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings"),  # or Phi-3 assumes one
    }


def dense(metadata: Metadata, _: Options) -> Options:
    return {"intermediate_size": metadata.count("{arch}.feed_forward_length", MOST_WIDTH)}


def read_router(metadata: Metadata) -> tuple[int, int]:
    """Return how many experts there are, and how many of them a token uses."""
    count = metadata.count("{arch}.expert_count", _MOST_EXPERTS)
    return count, metadata.count("{arch}.expert_used_count", count)


def window(metadata: Metadata, _: Options) -> Options:
    size = metadata.count("{arch}.attention.sliding_window", MOST_CONTEXT, 0, least=0)
    return {"sliding_window": size or None}


def layer_types(metadata: Metadata, config: Options, period: int) -> list[str]:
    """A file lists the layers that have its window, or says how often one has none. By default that is `period`."""
    layers, key = config["num_hidden_layers"], "{arch}.attention.sliding_window_pattern"
    if isinstance(metadata.raw(key), list):
        is_local = metadata.flags(key, layers)
    else:
        period = metadata.count(key, MOST_LAYERS, period)
        is_local = [(layer + 1) % period > 0 for layer in range(layers)]
    return ["sliding_attention" if each and config["sliding_window"] else "full_attention" for each in is_local]
