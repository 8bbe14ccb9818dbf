"""GGUF headers made byte by byte, so that any field can be wrong, and the least model of each kind of layer."""

import math
import struct

_KINDS = {bool: (7, "?"), int: (11, "q"), float: (6, "f"), str: (8, None)}


def string(text):
    data = text.encode("utf-8", "surrogateescape")
    return struct.pack("<Q", len(data)) + data


def key(name, value):
    """Bytes stand for a value that is already encoded, with its type."""
    if isinstance(value, bytes):
        return string(name) + value
    items = value if isinstance(value, list) else [value]
    kind, code = _KINDS[type(items[0])]
    body = struct.pack(f"<{len(items)}{code}", *items) if code else b"".join(map(string, items))
    return (
        string(name) + (struct.pack("<IIQ", 9, kind, len(items)) if items is value else struct.pack("<I", kind)) + body
    )


def tensor(name, shape, offset=0, kind=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)


def header(keys=(), tensors=(), *, version=3, counts=None):
    """`counts` are those that it claims of tensors and keys."""
    data = b"GGUF" + struct.pack("<IQQ", version, *counts or (len(tensors), len(keys))) + b"".join([*keys, *tensors])
    return data + bytes(-len(data) % 32)


_SIZES = {"block_count": 1, "context_length": 16, "embedding_length": 8, "feed_forward_length": 4}
_SIZES |= {"attention.head_count": 2}
_RMS = _SIZES | {"attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 100.0}
_MOE = {name: value for name, value in _RMS.items() if name != "feed_forward_length"}
_MOE |= {"expert_count": 2, "expert_used_count": 1, "expert_feed_forward_length": 4}
_SSM = {"ssm.time_step_rank": 2, "ssm.group_count": 1, "ssm.inner_size": 4, "ssm.state_size": 2, "ssm.conv_kernel": 2}
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.original_context_length": 8}
_COMMON = {"attn_norm": (8,), "attn_output": (8, 8), "ffn_norm": (8,)}
_QKV = _COMMON | {"attn_q": (8, 8), "attn_k": (4, 8), "attn_v": (4, 8)}
_HEAD_NORMS = {"attn_q_norm": (4,), "attn_k_norm": (4,)}
_DENSE = {"ffn_gate": (4, 8), "ffn_up": (4, 8), "ffn_down": (8, 4)}
_EXPERTS = {"ffn_gate_inp": (2, 8), "ffn_gate_up_exps": (2, 8, 8), "ffn_down_exps": (2, 8, 4)}
_SHARED = {f"{name}_shexp": shape for name, shape in _DENSE.items()} | {"ffn_gate_inp_shexp": (8,)}
_QWEN_NORMS = {"attn_norm": (8,), "post_attention_norm": (8,)}
_DELTA_NET = {"attn_qkv_gate": (12, 8), "ssm_beta_alpha": (4, 8), "ssm_conv1d": (8, 2), "ssm_norm": (2,)}
_GPT2 = _COMMON | {"attn_qkv": (24, 8), "ffn_up": (4, 8), "ffn_down": (8, 4)}
_GEMMA4 = _MOE | {"feed_forward_length": 4, "attention.sliding_window": 4, "attention.sliding_window_pattern": [False]}
_GEMMA4 |= {"attention.key_length": 4, "attention.key_length_swa": 2, "attention.shared_kv_layers": 0}
_GEMMA4 |= {"embedding_length_per_layer_input": 2, "final_logit_softcapping": 30.0}
_GEMMA4_NORMS = ("post_attention_norm", "post_ffw_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
_GEMMA4_OWN = dict.fromkeys((*_GEMMA4_NORMS, "post_norm"), (8,))
_GEMMA4_OWN |= {"inp_gate": (2, 8), "proj": (8, 2), "layer_output_scale": (1,)}
_PER_LAYER = {"token_embd": (3, 2), "model_proj": (2, 8), "proj_norm": (2,)}
_GPT_OSS = {name: shape for name, shape in _QKV.items() if "norm" not in name} | {"ffn_gate_inp": (2, 8)}
_GPT_OSS |= {f"{name}_exps": (2, *shape) for name, shape in _DENSE.items()}
_LATENT = {"attention.key_length_mla": 6, "attention.value_length_mla": 4, "rope.dimension_count": 2}
_LATENT |= {"attention.q_lora_rank": 3, "attention.kv_lora_rank": 5, "rope.scaling.yarn_log_multiplier": 0.1}
_LATENT |= {"feed_forward_length": 4, "leading_dense_block_count": 0, "expert_shared_count": 1}
_LATENT |= {"expert_group_count": 1, "expert_group_used_count": 1, "expert_weights_scale": 2.5}
_MLA = {"attn_q_a": (3, 8), "attn_q_a_norm": (3,), "attn_q_b": (12, 3), "attn_kv_a_mqa": (7, 8)}
_MLA |= {"attn_kv_a_norm": (5,), "attn_k_b": (2, 5, 4), "attn_v_b": (2, 4, 5)}

# By architecture: its keys, the weights of its one layer, and any other tensors.
MODELS = {
    "llama": (_RMS, _QKV | _DENSE, {"rope_freqs.weight": (2,), "output.weight": (3, 8)}),
    "smollm3": (_RMS | {"attention.rope_pattern": [False]}, _QKV | _DENSE, {}),
    "qwen3moe": (_MOE | _YARN, _QKV | _HEAD_NORMS | _EXPERTS, {}),
    "gemma3": (
        _RMS | {"attention.sliding_window": 4, "attention.sliding_window_pattern": 2, "rope.local.freq_base": 10.0},
        _QKV | _HEAD_NORMS | _DENSE | {"post_attention_norm": (8,), "post_ffw_norm": (8,)},
        {"v.patch.weight": (8,)},
    ),
    "phi3": (
        _RMS | {"rope.dimension_count": 2, "rope.scaling.original_context_length": 8, "rope.scaling.attn_factor": 1.5},
        _COMMON | {"attn_qkv": (16, 8), "ffn_up": (8, 8), "ffn_down": (8, 4)},
        {"rope_factors_short.weight": (1,), "rope_factors_long.weight": (1,)},
    ),
    "gpt2": (
        _SIZES | {"attention.layer_norm_epsilon": 1e-5},
        _GPT2,
        {f"blk.0.{name}.bias": shape[:1] for name, shape in _GPT2.items()}
        | {"position_embd.weight": (16, 8), "output_norm.bias": (8,)},
    ),
    "qwen35": (
        _RMS | _SSM | {"attention.head_count_kv": [1], "block_count": 2, "nextn_predict_layers": 1},
        _QWEN_NORMS | _HEAD_NORMS | _DENSE | {"attn_qkv": (24, 8), "attn_output": (8, 8)},
        {"blk.1.nextn.enorm.weight": (8,)},
    ),
    "qwen35moe": (
        _MOE | _SSM | {"expert_shared_feed_forward_length": 4},
        _QWEN_NORMS | _DELTA_NET | _EXPERTS | _SHARED | {"ssm_out": (8, 4)},
        {"blk.0.ssm_a": (2,), "blk.0.ssm_dt.bias": (2,)},
    ),
    "gemma4": (
        _GEMMA4,
        _COMMON | {"attn_q": (8, 8), "attn_k": (4, 8)} | _HEAD_NORMS | _DENSE | _EXPERTS | _GEMMA4_OWN,
        {f"per_layer_{name}.weight": shape for name, shape in _PER_LAYER.items()}
        | {"rope_freqs.weight": (2,), "blk.0.ffn_gate_inp.scale": (8,), "blk.0.ffn_down_exps.scale": (2,)},
    ),
    "gpt-oss": (
        _MOE | _YARN | {"attention.sliding_window": 4},
        _QWEN_NORMS | _GPT_OSS | {"attn_sinks": (2,)},
        {f"blk.0.{name}.bias": shape[:-1] for name, shape in _GPT_OSS.items()},
    ),
    "deepseek2": (
        _MOE | _YARN | _LATENT,
        _COMMON | _MLA | _EXPERTS | {f"{name}_shexp": shape for name, shape in _DENSE.items()},
        {"blk.0.exp_probs_b.bias": (2,)},
    ),
    "mistral3": (
        _RMS | _YARN | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1},
        _QKV | _DENSE,
        {},
    ),
}


def model_header(architecture, keys=None, shapes=None):
    """Return the header of one of `MODELS` with these changes, and the size of its F32 tensors. None removes."""
    own, layer, others = MODELS[architecture]
    values = {"general.architecture": architecture} | {f"{architecture}.{name}": each for name, each in own.items()}
    usual = {"token_embd.weight": (3, 8), "output_norm.weight": (8,)} | others
    usual |= {f"blk.0.{name}.weight": shape for name, shape in layer.items()}
    tensors, size = [], 0
    for name, shape in (usual | (shapes or {})).items():
        if shape is not None:
            tensors.append(tensor(name, shape, size))
            size += -(-math.prod(shape) // 8) * 32
    return header(
        [key(name, each) for name, each in (values | (keys or {})).items() if each is not None], tensors
    ), size


def ones(size):
    return struct.pack("<f", 1) * (size // 4)


def model(architecture, keys=None, shapes=None):
    """Return the whole file, whose every weight is 1."""
    data, size = model_header(architecture, keys, shapes)
    return data + ones(size)
