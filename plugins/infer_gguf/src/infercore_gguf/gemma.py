"""Restates the metadata of Gemma 3 and 4, whose local and global layers differ."""

import math
from collections.abc import Container

from infercore import ModelError
from infercore_gguf import sizes
from infercore_gguf.metadata import Metadata
from infercore_gguf.rope import FREQUENCIES, Factors, read_base
from infercore_gguf.sizes import Options

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_PERIOD = 6
_GEMMA3_27B_LAYERS = 62
_UNROTATED = 1e20  # the converter stops a dimension by dividing its frequency by more than this


def gemma3(metadata: Metadata, config: Options) -> Options:
    """No key has the attention's scale. It follows from a head's size, but for 27B, which is known by its depth."""
    share = max(config["hidden_size"] // config["num_attention_heads"], 1)
    return {
        "query_pre_attn_scalar": share if config["num_hidden_layers"] == _GEMMA3_27B_LAYERS else config["head_dim"],
        "layer_types": sizes.layer_types(metadata, config, _PERIOD),
        "rope_parameters": {_GLOBAL: config["rope_parameters"], _LOCAL: _local_rope(metadata)},
    }


def gemma4(metadata: Metadata, config: Options, tensors: Container[str], factors: Factors) -> Options:
    """No key says that the global layers' keys are their values. They then have no tensor for values."""
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    window = sizes.window(metadata, config)
    kinds = sizes.layer_types(metadata, config | window, _PERIOD)
    if kinds[-1] != _GLOBAL:
        raise ModelError(f"{metadata.file} has a window in its last layer, as no Gemma 4 does. Use another file.")
    head_dims = {_GLOBAL: _head_dim(metadata, heads, ""), _LOCAL: _head_dim(metadata, heads, "_swa")}
    kv_heads = metadata.counts("{arch}.attention.head_count_kv", layers, heads)
    for each in kv_heads:
        sizes.require_multiple(metadata, "head_count", heads, "head_count_kv", each)
    first_global = f"blk.{kinds.index(_GLOBAL)}"
    shared = metadata.count("{arch}.attention.shared_kv_layers", layers - 1, 0, least=0)
    return {
        **window,
        **_mlps(metadata, layers, shared),
        "layer_types": kinds,
        "num_key_value_heads": kv_heads[0],
        "head_dim": head_dims[_LOCAL],
        "per_layer_config": {
            str(layer): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(kinds)
        },
        "attention_k_eq_v": not any(f"{first_global}.{name}.weight" in tensors for name in ("attn_v", "attn_qkv")),
        "num_kv_shared_layers": shared,
        "rope_parameters": {
            _GLOBAL: _global_rope(metadata, factors, head_dims[_GLOBAL]),
            _LOCAL: _local_rope(metadata),
        },
        "rms_norm_eps": sizes.read_epsilon(metadata),
        "hidden_size_per_layer_input": metadata.count(
            "{arch}.embedding_length_per_layer_input", sizes.MOST_HEAD_DIM, 0, least=0
        ),
        "final_logit_softcapping": metadata.number("{arch}.final_logit_softcapping", 0, 1e6, 0.0),
    }


def _head_dim(metadata: Metadata, heads: int, suffix: str) -> int:
    size = sizes.read_head_dim(metadata, f"{{arch}}.attention.key_length{suffix}", heads, least=2)
    sizes.require_multiple(metadata, f"key_length{suffix}", size, "RoPE's pair", 2)
    for key in ("attention.value_length", "rope.dimension_count"):
        metadata.count(f"{{arch}}.{key}{suffix}", size, size, least=size)
    return size


def _local_rope(metadata: Metadata) -> Options:
    return {"rope_theta": read_base(metadata, "{arch}.rope.freq_base_swa")}


def _global_rope(metadata: Metadata, factors: Factors, head_dim: int) -> Options:
    divisors = factors.get(FREQUENCIES, [])
    rotated = divisors.count(1)
    is_proportional = rotated > 0 and all(each > _UNROTATED for each in divisors[rotated:])
    if len(factors) != 1 or len(divisors) != head_dim // 2 or not is_proportional:
        raise ModelError(
            f"{metadata.file} needs {head_dim // 2} numbers in {FREQUENCIES}: 1 for each pair that RoPE rotates, "
            "and then 1e30 for the rest. Fetch or convert it again."
        )
    return {
        "rope_type": "proportional",
        "rope_theta": read_base(metadata, "{arch}.rope.freq_base"),
        "partial_rotary_factor": math.nextafter(2 * rotated / head_dim, 1),  # the core rounds its product down
    }


def _mlps(metadata: Metadata, layers: int, shared: int) -> Options:
    widths = metadata.counts("{arch}.feed_forward_length", layers, sizes.MOST_WIDTH)
    size, is_doubled = widths[0], widths[-1] != widths[0]
    if widths != [size] * (layers - shared) + [size * (1 + is_doubled)] * shared:
        raise ModelError(
            f"{metadata.file} has a feed_forward_length for each layer. infercore supports one for all, "
            "or twice that in the layers that share a KV cache. Use another file."
        )
    options = {"intermediate_size": size, "use_double_wide_mlp": is_doubled}
    if not metadata.get("{arch}.expert_count", int, 0):
        return options
    count, chosen = sizes.read_router(metadata)
    size = metadata.count("{arch}.expert_feed_forward_length", sizes.MOST_WIDTH)
    return options | {
        "enable_moe_block": True,
        "num_experts": count,
        "top_k_experts": chosen,
        "moe_intermediate_size": size,
    }
