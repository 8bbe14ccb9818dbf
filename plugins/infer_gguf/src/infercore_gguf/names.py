"""Gives a family's spec the names that GGUF has for its tensors, and undoes the converter's changes to them.

It goes by the roles that a layer has and by the tensors that the file has, and knows no family.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import fields, replace
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from infercore import ModelError
from infercore.contract import Array
from infercore.models import (
    AttentionSpec,
    Config,
    DecoderSpec,
    GatedDeltaNetSpec,
    LatentAttentionSpec,
    LayerNames,
    LayerSpec,
    Stored,
    WeightNames,
)

PAIRED_ROWS = "gguf_paired_rows"
"""In a config: each two rows of a query or key head that RoPE rotates together are side by side, not half apart."""

_Roles: TypeAlias = dict[str, tuple[Stored, ...]]

_LAYER = "blk.{layer}."
_PLAIN = {
    "attention_norm": ("attn_norm",),
    "query_norm": ("attn_q_norm",),
    "key_norm": ("attn_k_norm",),
    "attention_out": ("attn_output",),
    "attention_post_norm": ("post_attention_norm",),
    "mlp_norm": ("ffn_norm",),
    "router": ("ffn_gate_inp",),
    "mlp_in": ("ffn_gate", "ffn_up"),
    "mlp_out": ("ffn_down",),
    "shared_in": ("ffn_gate_shexp", "ffn_up_shexp"),
    "shared_out": ("ffn_down_shexp",),
    "shared_gate": ("ffn_gate_inp_shexp",),
    "mlp_post_norm": ("post_ffw_norm",),
    "sinks": ("attn_sinks",),
    "experts_norm": ("pre_ffw_norm_2",),
    "experts_post_norm": ("post_ffw_norm_2",),
    "shared_post_norm": ("post_ffw_norm_1",),
    "input_gate": ("inp_gate",),
    "input_out": ("proj",),
    "input_post_norm": ("post_norm",),
    "layer_scale": ("layer_output_scale",),
}
_WITH_OTHER_SUFFIXES = {
    "choice_bias": Stored("exp_probs_b", suffix=".bias"),
    "router_norm": Stored("ffn_gate_inp", suffix=".scale"),
    "expert_scales": Stored("ffn_down_exps", suffix=".scale"),
}
_OF_ALL_LAYERS = {"input_projection": "per_layer_model_proj", "input_norm": "per_layer_proj_norm"}
_OF_SEVERAL_PARTS = ("qkv", "rates", "mlp_in", "shared_in")
_IN_THE_SHORT_FORM = {each.name for each in fields(WeightNames)} & {each.name for each in fields(LayerNames)}


def adapt(spec: DecoderSpec, config: Config, shapes: Mapping[str, tuple[int, ...]]) -> DecoderSpec:
    present = defaultdict[str, set[str]](set)
    for name in shapes:
        if name.startswith("blk."):
            number, _, own = name.removeprefix("blk.").partition(".")
            present[number].add(own)
    has_paired_rows, renamed = config.flag(PAIRED_ROWS, False), cache(_renamed)
    described = [renamed(each, frozenset(present[str(i)]), has_paired_rows) for i, each in enumerate(spec.layers)]
    layers, ends = [layer for layer, _ in described], _ends(spec.names, shapes)
    read = {f"blk.{index}.{own}" for index, (_, tensors) in enumerate(described) for own in tensors}
    read |= _tensors(part for role in _OF_ALL_LAYERS for part in layers[0].names.parts(role))
    if unread := sorted(shapes.keys() - read - _tensors(filter(None, ends.values()))):
        others = f" and {len(unread) - 1} more" * (len(unread) > 1)
        raise ModelError(
            f"The GGUF file has the tensor {unread[0]}{others}, for which a {config.get('model_type')} of "
            f"{spec.n_layers} layers has no place in infercore. Use another file."
        )
    usual = next((each for each in layers if isinstance(each.mixer, AttentionSpec)), layers[0]).names
    names = WeightNames(**{role: getattr(usual, role) for role in _IN_THE_SHORT_FORM}, **ends)
    return replace(spec, names=names, unlike_layers=()).with_layers(layers)


def _ends(names: WeightNames, present: Container[str]) -> dict[str, Any]:
    embedding = Stored("token_embd")
    return {
        "embedding": embedding,
        "positions": names.positions and Stored("position_embd"),
        "layer_embedding": names.layer_embedding and Stored("per_layer_token_embd"),
        "final_norm": Stored("output_norm", names.final_norm.bias),
        "head": Stored("output", "output.bias" in present) if "output.weight" in present else embedding,
    }


def _tensors(parts: Iterable[Stored]) -> set[str]:
    return {part.name + suffix for part in parts for suffix in (part.suffix, *[".bias"] * part.bias)}


def _renamed(layer: LayerSpec, present: frozenset[str], has_paired_rows: bool) -> tuple[LayerSpec, set[str]]:
    """Return it with the tensors that it reads. These, like those `present`, are named as within a layer.

    No gain has an offset, since the converter adds any.
    """
    names, mixer = layer.names, layer.mixer
    # A family with one tensor for `mlp_in`, fused or with no gate, has it under the name of the up projection.
    roles = {role: _stored(*own[-count:]) for role, own in _PLAIN.items() if (count := len(names.parts(role)))}
    roles |= {role: (part,) for role, part in _WITH_OTHER_SUFFIXES.items() if names.parts(role)}
    if names.experts_norm:  # its shared expert is named as a dense MLP is
        roles |= {"shared_in": _stored(*_PLAIN["mlp_in"]), "shared_out": _stored(*_PLAIN["mlp_out"])}
    if names.mlp_norm and not names.attention_post_norm and "post_attention_norm.weight" in present:
        roles["mlp_norm"] = _stored("post_attention_norm")
    may_have_bias: list[str] = []
    if layer.ffn.experts:
        roles["mlp_in"] = _fused_or("ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps"), present)
        roles["mlp_out"] = _stored("ffn_down_exps")
    else:
        may_have_bias += "mlp_in", "mlp_out"
    if isinstance(mixer, AttentionSpec):
        roles |= _attention(mixer, names, has_paired_rows, present)
        may_have_bias += "qkv", "gate", "attention_out"
    elif isinstance(mixer, LatentAttentionSpec):
        roles |= _latent_attention(names, present)
    else:
        roles |= _delta_net(mixer, present)
        mixer = replace(mixer, is_tiled=mixer.key_heads != mixer.value_heads)
    changes: dict[str, Any] = {"mlp_norm": None}
    changes |= {role: replace(part, name=own) for role, own in _OF_ALL_LAYERS.items() for part in names.parts(role)}
    read = _spare(layer)
    for role, parts in roles.items():
        is_stored = role in may_have_bias and any(f"{part.name}.bias" in present for part in parts)
        usual = names.parts(role)[0]
        biased = [replace(part, bias=is_stored or usual.bias, factor=usual.factor) for part in parts]
        whole = tuple(replace(part, name=_LAYER + part.name) for part in biased)
        changes[role] = whole if role in _OF_SEVERAL_PARTS else whole[0]
        read |= _tensors(biased)
    return replace(layer, mixer=mixer, names=LayerNames(**changes)), read


def _spare(layer: LayerSpec) -> set[str]:
    """Return the tensors that published files have in such a layer, though nothing need read them."""
    if isinstance(layer.mixer, AttentionSpec) and layer.mixer.kv_source is not None:
        return {"attn_k.weight", "attn_v.weight", "attn_k_norm.weight"}
    return {"attn_kv_b.weight"} if isinstance(layer.mixer, LatentAttentionSpec) else set()


def _stored(*names: str) -> tuple[Stored, ...]:
    return tuple(map(Stored, names))


def _fused_or(fused: str, separate: tuple[str, ...], present: Container[str]) -> tuple[Stored, ...]:
    return _stored(fused) if f"{fused}.weight" in present else _stored(*separate)


def _some_rows(name: str, order: Array, rows: int) -> Stored:
    is_whole = np.array_equal(order.ravel(), np.arange(rows))
    return Stored(name) if is_whole else Stored(name, order=tuple(order.ravel().tolist()), rows=rows)


def _attention(mixer: AttentionSpec, names: LayerNames, has_paired_rows: bool, present: Container[str]) -> _Roles:
    """With a gate, the query's matrix has each head's query and then its gate."""
    has_gate, has_keys = bool(names.gate), mixer.kv_source is None
    queries = np.arange(mixer.query_size * (1 + has_gate)).reshape(mixer.heads, -1, mixer.head_dim)
    values = np.arange(mixer.kv_size)
    query, key = queries[:, 0], values.reshape(-1, mixer.head_dim)
    if has_paired_rows:
        query, key = (np.concatenate([each[:, 0::2], each[:, 1::2]], axis=1) for each in (query, key))
    qkv: tuple[Stored, ...]
    if "attn_qkv.weight" in present:
        name, rows = "attn_qkv", queries.size + 2 * values.size
        order = np.concatenate([query, queries.size + key, queries.size + key.size + values], axis=None)
        qkv = (_some_rows(name, order if has_keys else query, rows),)
    else:
        name, rows = "attn_q", queries.size
        value = "attn_k" if len(names.qkv) == 3 and names.qkv[1] == names.qkv[2] else "attn_v"
        qkv = _some_rows(name, query, rows), _some_rows("attn_k", key, key.size), Stored(value)
        qkv = qkv if has_keys else qkv[:1]
    return {"qkv": qkv, "gate": (_some_rows(name, queries[:, 1], rows),)} if has_gate else {"qkv": qkv}


def _latent_attention(names: LayerNames, present: Container[str]) -> _Roles:
    """The rows keep the checkpoint's order. Newer files have `attn_kv_b` in two, with the keys' part transposed."""
    query, key = names.qkv
    roles: _Roles = {
        "qkv": (replace(query, name="attn_q_a" if names.query_up else "attn_q"), replace(key, name="attn_kv_a_mqa")),
        "key_norm": _stored("attn_kv_a_norm"),
    }
    if names.query_up:
        roles |= {"query_norm": _stored("attn_q_a_norm"), "query_up": (replace(names.query_up, name="attn_q_b"),)}
    if "attn_k_b.weight" in present or "attn_kv_b.weight" not in present:
        return roles | {"key_up": _stored("attn_k_b"), "value_up": _stored("attn_v_b")}
    return roles | {
        role: (replace(names.parts(role)[0], name="attn_kv_b", alternatives=()),) for role in ("key_up", "value_up")
    }


def _delta_net(mixer: GatedDeltaNetSpec, present: Container[str]) -> _Roles:
    """The value heads stay tiled, since `ssm_out` has them as columns, which cannot move within its blocks."""
    qkv, gate = _stored("attn_qkv", "attn_gate")
    if "attn_qkv_gate.weight" in present:
        rows = np.arange(mixer.qkv_size + mixer.output_size)
        qkv, gate = (_some_rows("attn_qkv_gate", each, rows.size) for each in np.split(rows, [mixer.qkv_size]))
    return {
        "qkv": (qkv,),
        "gate": (gate,),
        "rates": _fused_or("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), present),
        "conv": _stored("ssm_conv1d"),
        "decay_log": (Stored("ssm_a", suffix="", convert=_log_of_negated),),
        "decay_bias": (Stored("ssm_dt", suffix=".bias"),),
        "state_norm": _stored("ssm_norm"),
        "attention_out": _stored("ssm_out"),
    }


def _log_of_negated(stored: Array) -> Array:
    with np.errstate(all="ignore"):  # a damaged number fails the request whose logits it reaches
        logs: Array = np.log(-stored.astype(np.float32))
    return logs
