"""Restates each architecture's metadata as the `config.json` of its family.

Where the converter drops an option, the value is the one that llama.cpp runs with.
"""

import math
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial

from infercore import ModelError
from infercore.models import TensorPlace
from infercore_gguf.deepseek import deepseek2
from infercore_gguf.gemma import gemma3, gemma4
from infercore_gguf.metadata import Metadata
from infercore_gguf.names import PAIRED_ROWS
from infercore_gguf.refusals import require_all_read, require_model
from infercore_gguf.rope import FACTOR_TENSORS, MOST_CONTEXT, Factors, read_mscale, read_original
from infercore_gguf.sizes import (
    MOST_HEADS,
    MOST_LAYERS,
    MOST_MIXER_WIDTH,
    MOST_WIDTH,
    Options,
    dense,
    layer_types,
    like_llama,
    read_head_dim,
    read_router,
    require_multiple,
    window,
)

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_BESIDE_THE_TEXT = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_OF_EACH_HEAD = (".attn_k_b.weight", ".attn_v_b.weight")


@dataclass(frozen=True)
class _Architecture:
    """How to read one of llama.cpp's architectures as a family.

    Attributes:
        additions: Each takes the config so far, and returns what to add or change.
        base: Comes before those, and is also given the tensors' names and RoPE's factors.
        has_paired_rows: Whether the converter put the query's and key's rows that RoPE rotates together side by side.
    """

    model_type: str
    additions: tuple[Callable[[Metadata, Options], Options], ...] = ()
    base: Callable[[Metadata, Options, Container[str], Factors], Options] = like_llama
    has_paired_rows: bool = False


def read_config(
    metadata: Metadata, tensors: Mapping[str, TensorPlace], read_factors: Callable[[TensorPlace], list[float]]
) -> Options:
    require_model(metadata, _ARCHITECTURES)
    architecture = _ARCHITECTURES[metadata.architecture]
    if (embedding := tensors.get("token_embd.weight")) is None:
        raise ModelError(f"{metadata.file} has no tensor token_embd.weight, so it is no whole model. Use another file.")
    config: Options = {
        "model_type": architecture.model_type,
        PAIRED_ROWS: architecture.has_paired_rows,
        "dtype": _dtype(weights_of(metadata, tensors)),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": len(_layers(metadata)[0]),
        "max_position_embeddings": metadata.count("{arch}.context_length", MOST_CONTEXT),
        "hidden_size": metadata.count("{arch}.embedding_length", MOST_MIXER_WIDTH),
        "num_attention_heads": metadata.count("{arch}.attention.head_count", MOST_HEADS),
    }
    factors = {name: read_factors(tensors[name]) for name in FACTOR_TENSORS if name in tensors}
    config |= architecture.base(metadata, config, tensors, factors)
    for addition in architecture.additions:
        config |= addition(metadata, config)
    require_all_read(metadata)
    return config


def weights_of(metadata: Metadata, tensors: Mapping[str, TensorPlace]) -> dict[str, TensorPlace]:
    """Leave out the tensors for images, sound and multi-token prediction (MTP), and those that are in the config."""
    others = (*_BESIDE_THE_TEXT, *(f"blk.{layer}." for layer in _layers(metadata)[1]))
    names = (name for name in tensors if not name.startswith(others) and name not in FACTOR_TENSORS)
    return {name: _as_matrix(tensors[name]) if name.endswith(_OF_EACH_HEAD) else tensors[name] for name in names}


def _as_matrix(place: TensorPlace) -> TensorPlace:
    """The heads' matrices become one, from top to bottom."""
    return replace(place, shape=(math.prod(place.shape[:-1]), place.shape[-1]))


def _layers(metadata: Metadata) -> tuple[range, range]:
    """Return the model's own layers, and those of MTP, which `block_count` includes."""
    total = metadata.count("{arch}.block_count", MOST_LAYERS)
    own = total - metadata.count("{arch}.nextn_predict_layers", total - 1, 0, least=0)
    return range(own), range(own, total)


def _dtype(tensors: Mapping[str, TensorPlace]) -> str:
    """Vectors are F32 in every file, so it is that of the most bytes."""
    sizes = Counter[str]()
    for place in tensors.values():
        sizes[place.format.name] += place.size
    return _DTYPES[sizes.most_common(1)[0][0]] if sizes.keys() <= _DTYPES.keys() else "bfloat16"


def _without_rope(metadata: Metadata, _config: Options, _tensors: Container[str], factors: Factors) -> Options:
    if factors:
        raise ModelError(f"{metadata.file} has {min(factors)}, but its architecture has no RoPE. Use another file.")
    return {}


def _router(metadata: Metadata) -> Options:
    count, chosen = read_router(metadata)
    return {"num_experts": count, "num_experts_per_tok": chosen}


def _experts(metadata: Metadata, _: Options) -> Options:
    metadata.raw("{arch}.feed_forward_length")  # it is for dense layers, and there are none
    size = metadata.count("{arch}.expert_feed_forward_length", MOST_WIDTH)
    return _router(metadata) | {"intermediate_size": size, "moe_intermediate_size": size, "norm_topk_prob": True}


def _shared_expert(metadata: Metadata, _: Options) -> Options:
    return {"shared_expert_intermediate_size": metadata.count("{arch}.expert_shared_feed_forward_length", MOST_WIDTH)}


def _kind_of_llama(metadata: Metadata, config: Options) -> Options:
    if metadata.get("{arch}.expert_count", int, 0):
        return {"model_type": "mixtral"} | _router(metadata)
    return {"model_type": "mistral"} if config["sliding_window"] else {}


def _rope_pattern(metadata: Metadata, config: Options) -> Options:
    key = "{arch}.attention.rope_pattern"
    return {"no_rope_layers": metadata.flags(key, config["num_hidden_layers"])} if key in metadata else {}


def _gpt_oss(metadata: Metadata, config: Options) -> Options:
    """Its first files do not say that YaRN's bounds are not truncated, which they are in no gpt-oss."""
    truncate = metadata.get("{arch}.rope.scaling.yarn_truncate", bool, False)
    return {
        "layer_types": layer_types(metadata, config, 2),
        "rope_parameters": config["rope_parameters"] | {"truncate": truncate},
    }


def _mistral3(metadata: Metadata, config: Options) -> Options:
    rope = dict(config["rope_parameters"])
    if mscale := read_mscale(metadata, rope):
        rope |= {"mscale": 1, "mscale_all_dim": mscale}
    rope["llama_4_scaling_beta"] = metadata.number("{arch}.attention.temperature_scale", 0, 100, 0.0)
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": read_original(metadata, config["max_position_embeddings"]),
    }


def _delta_net(metadata: Metadata, config: Options) -> Options:
    """Its sizes are under the keys that were made for Mamba."""
    value_heads = metadata.count("{arch}.ssm.time_step_rank", MOST_HEADS)
    key_heads = metadata.count("{arch}.ssm.group_count", value_heads)
    width = metadata.count("{arch}.ssm.inner_size", MOST_MIXER_WIDTH)
    require_multiple(metadata, "ssm.time_step_rank", value_heads, "ssm.group_count", key_heads)
    require_multiple(metadata, "ssm.inner_size", width, "ssm.time_step_rank", value_heads)
    key = "{arch}.attention.recurrent_layers"
    listed = metadata.flags(key, config["num_hidden_layers"]) if key in metadata else None
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": read_head_dim(metadata, "{arch}.ssm.state_size", key_heads),
        "linear_value_head_dim": width // value_heads,
        "linear_conv_kernel_dim": metadata.count("{arch}.ssm.conv_kernel", 64, least=2),
        "full_attention_interval": metadata.count("{arch}.full_attention_interval", MOST_LAYERS, 4),
        "layer_types": listed and ["linear_attention" if each else "full_attention" for each in listed],
    }


def _gpt2(metadata: Metadata, config: Options) -> Options:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    require_multiple(metadata, "embedding_length", width, "head_count", heads)
    metadata.count("{arch}.attention.head_count_kv", heads, heads, least=heads)
    return {
        "n_embd": width,
        "n_head": heads,
        "n_layer": config["num_hidden_layers"],
        "n_inner": config["intermediate_size"],
        "n_positions": config["max_position_embeddings"],
        "layer_norm_epsilon": metadata.number("{arch}.attention.layer_norm_epsilon", 1e-30, 1),
    }


_WITH_PARTIAL_ROPE = partial(like_llama, has_partial_rope=True)
_ARCHITECTURES = {
    "deepseek2": _Architecture("deepseek_v3", (dense,), deepseek2),
    "gemma3": _Architecture("gemma3_text", (dense, window, gemma3)),
    "gemma4": _Architecture("gemma4_text", (), gemma4),
    "gpt-oss": _Architecture("gpt_oss", (_experts, window, _gpt_oss)),
    "gpt2": _Architecture("gpt2", (dense, _gpt2), _without_rope),
    "llama": _Architecture("llama", (dense, window, _kind_of_llama), has_paired_rows=True),
    "mistral3": _Architecture("ministral3", (dense, window, _mistral3), has_paired_rows=True),
    "phi3": _Architecture("phi3", (dense, window), _WITH_PARTIAL_ROPE),
    "qwen2": _Architecture("qwen2", (dense,)),
    "qwen3": _Architecture("qwen3", (dense,)),
    "qwen35": _Architecture("qwen3_5_text", (dense, _delta_net), _WITH_PARTIAL_ROPE),
    "qwen35moe": _Architecture("qwen3_5_moe_text", (_experts, _shared_expert, _delta_net), _WITH_PARTIAL_ROPE),
    "qwen3moe": _Architecture("qwen3_moe", (_experts,)),
    "smollm3": _Architecture("smollm3", (dense, _rope_pattern), has_paired_rows=True),
}
