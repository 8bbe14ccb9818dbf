"""Writes a shape as a GGUF file with random weights. llama.cpp's converter needs a real checkpoint."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeAlias

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.gguf_keys import architecture_keys
from infercore.contract import Array
from infercore.models import AttentionSpec, Checkpoint, Config, DecoderSpec, GatedDeltaNetSpec
from infercore.models.names import LARGE, NORMS, OF_A_LAYER, OF_EACH_EXPERT
from infercore_gguf.names import adapt

Quantizer: TypeAlias = Callable[[Array, Type], Array]

_TABLES = ("embedding", "layer_embedding", "head")
_NARROWER = {Type.Q4_K: Type.Q5_0, Type.Q6_K: Type.Q8_0}
_POOL_SHAPE = 1024, 1024
_DEVIATION = 0.02
_MEANS = {**dict.fromkeys((*NORMS, "state_norm", "expert_scales", "layer_scale"), 1.0), "decay_log": -1.0}
_MEANS |= dict.fromkeys(("query_norm", "key_norm"), 0.3)  # Gemma 4 does not scale its scores


@dataclass(frozen=True)
class _Tensor:
    """`role` is one of `WeightNames` or `LayerNames`, or `bias`."""

    role: str
    layer: int
    shape: tuple[int, ...]


def export(shape: Path, target: Path, kind: str = "F16", quantize: Quantizer = gguf.quantize) -> None:
    """Write the folder `shape` as F16, MXFP4, Q4_0 or Q4_K_M, a tensor at a time. `quantize` must know its types.

    Each matrix is drawn from one pool of blocks, since quantising billions of weights takes minutes.
    """
    config = Config(json.loads((shape / "config.json").read_bytes()))
    spec, random = Checkpoint(str(shape), random_weights=True).spec, np.random.default_rng(0)
    architecture, keys = architecture_keys(spec, config)
    writer = gguf.GGUFWriter(target, architecture)
    for key, value in keys.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, value_type)
    _add_vocabulary(writer, spec.vocab_size)

    @cache
    def pool(number: Type, deviation: float) -> Array:
        floats = random.normal(0, deviation, _POOL_SHAPE).astype(np.float32)
        return quantize(floats, number).view(np.uint8).reshape(floats.size // 256, -1)

    tensors = dict(_tensors(_as_published(spec, config)))
    types = {name: _type_of(name, tensor, kind) for name, tensor in tensors.items()}
    constants = _rope_factors(spec)
    for name, values in constants.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), _bytes(tensor, types[name]), types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in constants.values():
        writer.write_tensor_data(values)
    for name, tensor in tensors.items():
        if tensor.role == "final_norm":  # were its gains all positive, a tied head would repeat each token
            writer.write_tensor_data(random.choice([-1, 1], tensor.shape).astype("f4"))
        elif types[name] == Type.F32:
            writer.write_tensor_data(random.normal(_MEANS.get(tensor.role, 0), _DEVIATION, tensor.shape).astype("f4"))
        else:
            # The token must outweigh what attention adds to every position, or all would choose the same experts.
            is_faint = tensor.role != "embedding" or spec.embedding_scale != 1
            runs = pool(types[name], _DEVIATION if is_faint else 10)
            drawn = runs[random.integers(len(runs), size=math.ceil(math.prod(tensor.shape) / 256))]
            writer.write_tensor_data(drawn.ravel()[: _bytes(tensor, types[name])])
    writer.close()  # type: ignore[no-untyped-call, unused-ignore]


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """The bytes, and then numbers."""
    alphabet = sorted(ByteLevel.alphabet())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*alphabet, *(str(10 + index) for index in range(size - len(alphabet)))])
    writer.add_token_merges(["1 0"])


def _as_published(spec: DecoderSpec, config: Config) -> DecoderSpec:
    """Give it GGUF's names. Where a weight has two forms, the names that a file has choose between them."""
    present = ["output.weight"] * (spec.names.head != spec.names.embedding)
    for index, layer in enumerate(spec.layers):
        own = ["post_attention_norm"] * (config.get("model_type") != "qwen3_moe")
        own += ["ffn_gate_up_exps"] * bool(layer.names.experts_norm)
        own += ["attn_qkv_gate", "ssm_beta_alpha"] * isinstance(layer.mixer, GatedDeltaNetSpec)
        present += [f"blk.{index}.{name}.weight" for name in own]
    return adapt(spec, config, dict.fromkeys(present, ()))


def _tensors(spec: DecoderSpec) -> Iterator[tuple[str, _Tensor]]:
    """A tensor that has two roles comes twice."""
    for role, shape in (
        ("head", (spec.vocab_size, spec.hidden_size)),
        ("embedding", (spec.vocab_size, spec.hidden_size)),
        ("layer_embedding", (spec.vocab_size, spec.n_layers * spec.layers[0].input_size)),
        ("final_norm", (spec.hidden_size,)),
    ):
        yield from ((part.name + part.suffix, _Tensor(role, 0, shape)) for part in spec.names.parts(role))
    for index, layer in enumerate(spec.layers):
        for role in filter(layer.names.parts, OF_A_LAYER):
            parts, (rows, *rest) = layer.names.parts(role), layer.shapes[role]
            shares = [rows // len(parts)] * len(parts)
            if len(parts) == 3 and isinstance(layer.mixer, AttentionSpec):
                shares = [layer.mixer.query_size, layer.mixer.kv_size, layer.mixer.kv_size]
            stack = [layer.ffn.experts.count] if layer.ffn.experts and role in OF_EACH_EXPERT else []
            for part, share in zip(parts, shares, strict=True):
                name, front = part.at(index, None).name, (*stack, part.rows or share)
                yield name + part.suffix, _Tensor(role, index, (*front, *rest[-1:]))
                if part.bias:
                    yield f"{name}.bias", _Tensor("bias", index, front)


def _rope_factors(spec: DecoderSpec) -> dict[str, Array]:
    rotary = spec.attention_of(spec.n_layers - 1).rotary
    if rotary is None or all(rotary.frequencies):
        return {}
    return {"rope_freqs.weight": np.where(rotary.frequencies, 1, 1e30).astype(np.float32)}


def _type_of(name: str, tensor: _Tensor, kind: str) -> Type:
    """As `llama-quantize` chooses for a whole model. Q4_K_M gives more bits to some matrices of half the layers."""
    if tensor.role not in (*LARGE, *_TABLES):
        return Type.F16 if tensor.role == "rates" else Type.F32
    if kind == "F16":
        return Type.F16
    if kind == "MXFP4":
        return Type.MXFP4 if "_exps" in name else Type.Q8_0
    if kind == "Q4_0":
        return Type.Q6_K if tensor.role in _TABLES else Type.Q4_0
    if tensor.role == "input_projection":
        return Type.BF16
    has_more_bits = tensor.role in _TABLES or (tensor.layer % 2 == 0 and ("attn_v" in name or "ffn_down" in name))
    wide = Type.Q6_K if has_more_bits else Type.Q4_K
    return _NARROWER[wide] if tensor.shape[-1] % 256 else wide


def _bytes(tensor: _Tensor, number: Type) -> int:
    size, block_bytes = gguf.GGML_QUANT_SIZES[number]
    return int(math.prod(tensor.shape) // size * block_bytes)
