"""Gemma 4's text: dense, with experts beside the MLP, or small, with per-layer inputs and shared KV layers."""

from dataclasses import replace

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import (
    LAYER_TYPES,
    per_layer,
    stacked_experts,
    with_head_norms,
    with_post_norms,
    wrapped,
)
from infercore.models.layers import ExpertsSpec, LayerSpec
from infercore.models.mixers import AttentionSpec
from infercore.models.names import Stored
from infercore.models.rope import read_rotary, rope_settings
from infercore.models.spec import DecoderSpec

_DEFAULTS = {
    "vocab_size": 262_144,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_LAYER = "model.layers.{layer}"


def read(config: Config) -> DecoderSpec:
    if config.get("use_bidirectional_attention") != "vision":  # which leaves text causal
        config.require("use_bidirectional_attention", None)
    config = config.with_defaults(**_DEFAULTS)
    activation = config.get("hidden_activation", "gelu_pytorch_tanh")
    spec = llama.read(config.with_values(rope_parameters=None, hidden_act=activation))
    spec = wrapped(with_post_norms(with_head_norms(spec)))
    is_local = per_layer(config, "layer_types", spec.n_layers, LAYER_TYPES, lambda layer: (layer + 1) % 6 > 0)
    is_local[-1] = False
    sources = _kv_sources(is_local, config.count("num_kv_shared_layers", 0, least=0))
    layers = [_attention(spec, config, index, is_local[index], sources.get(index)) for index in range(spec.n_layers)]
    if config.flag("use_double_wide_mlp", False):
        wide = replace(spec.mlp, size=2 * spec.mlp.size)
        layers = [replace(layer, ffn=wide) if index in sources else layer for index, layer in enumerate(layers)]
    if config.flag("enable_moe_block", False):
        layers = [_with_experts(layer, config) for layer in layers]
    if size := config.count("hidden_size_per_layer_input", 0, least=0):
        config.require("vocab_size_per_layer_input", spec.vocab_size)
        layers = [_with_input(layer, size, index, spec.n_layers) for index, layer in enumerate(layers)]
        spec = replace(spec, names=replace(spec.names, layer_embedding=Stored("model.embed_tokens_per_layer")))
    return replace(
        spec.with_layers(layers),
        embedding_scale=spec.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping") if config.get("final_logit_softcapping") else None,
        joined_layers=frozenset(range(min(sources.values(), default=spec.n_layers) + 1, spec.n_layers)),
    )


def read_unified(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=1024, max_position_embeddings=262_144)
    return read(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))


def _kv_sources(is_local: list[bool], shared: int) -> dict[int, int]:
    """Each of the last `shared` layers reads the cache of the last other layer of its kind."""
    first = max(len(is_local) - shared, 0)
    last = {kind: index for index, kind in enumerate(is_local[:first])}
    if set(is_local) - set(last):
        raise ModelError(f"config.json has num_kv_shared_layers {shared}, which leaves some layer no cache to read.")
    return {index: last[is_local[index]] for index in range(first, len(is_local))}


def _attention(spec: DecoderSpec, config: Config, index: int, is_local: bool, source: int | None) -> LayerSpec:
    has_keys_as_values = config.flag("attention_k_eq_v", False) and not is_local
    sizes = _sizes(config, index, is_local, has_keys_as_values)
    heads, kv_heads, head_dim = spec.attention.heads, sizes.count("num_key_value_heads"), sizes.count("head_dim")
    if heads % kv_heads:
        raise ModelError(f"config.json has {heads} attention heads, which {kv_heads} key and value heads cannot share.")
    kind = "sliding_attention" if is_local else "full_attention"
    rope = (config.section("rope_parameters") or Config({})).get(kind, _ROPES[kind])
    mixer = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=1,
        rotary=read_rotary(rope_settings(config.with_values(rope_parameters=rope)), head_dim),
        window=config.count("sliding_window") if is_local else None,
        value_norm=source is None,
        kv_source=source,
    )
    layer, (query, key, value) = spec.layers[0], spec.names.qkv
    names = replace(layer.names, layer_scale=Stored(f"{_LAYER}.layer_scalar", suffix=""))
    if source is not None:
        return replace(layer, mixer=mixer, names=replace(names, qkv=(query,), key_norm=None))
    return replace(layer, mixer=mixer, names=replace(names, qkv=(query, key, key if has_keys_as_values else value)))


def _sizes(config: Config, index: int, is_local: bool, has_keys_as_values: bool) -> Config:
    """Published configs have options for the global layers. `transformers` saves each layer's changes instead."""
    if config.get("per_layer_config") is not None:
        listed = config.section("per_layer_config") or Config({})
        key = next(filter(listed.section, (f"{index:0{width}}" for width in (1, 2, 3))), "")
        for name in sorted(set(changes := listed.get(key, {})) - {"head_dim", "num_key_value_heads"}):
            raise ModelError(f"config.json sets {name} for layer {index} alone, which infercore does not support.")
        return config.with_values(**changes)
    if is_local:
        return config
    kv_heads = (has_keys_as_values and config.get("num_global_key_value_heads")) or config.get("num_key_value_heads")
    return Config({"head_dim": config.count("global_head_dim", 512), "num_key_value_heads": kv_heads})


def _with_experts(layer: LayerSpec, config: Config) -> LayerSpec:
    """The dense MLP becomes the shared expert."""
    size, count, chosen = map(config.count, ("moe_intermediate_size", "num_experts", "top_k_experts"))
    if chosen > count:
        raise ModelError(f"config.json has top_k_experts {chosen}, of only {count} experts.")
    experts = ExpertsSpec(count=count, chosen=chosen, renormalise=True, shared_size=layer.ffn.size)
    stacks = stacked_experts(f"{_LAYER}.experts", f"{_LAYER}.experts.switch_glu", size)
    separate = (Stored(f"{_LAYER}.experts.{{expert}}.{name}_proj") for name in ("gate", "up", "down"))
    gate, up, down = (replace(one, alternatives=each) for one, each in zip(separate, stacks, strict=True))
    names = replace(
        layer.names,
        router=Stored(f"{_LAYER}.router.proj"),
        router_norm=Stored(f"{_LAYER}.router.scale", suffix="", factor=layer.hidden_size**-0.5),
        expert_scales=Stored(f"{_LAYER}.router.per_expert_scale", suffix=""),
        experts_norm=Stored(f"{_LAYER}.pre_feedforward_layernorm_2"),
        mlp_in=(gate, up),
        mlp_out=down,
        experts_post_norm=Stored(f"{_LAYER}.post_feedforward_layernorm_2"),
        shared_in=layer.names.mlp_in,
        shared_out=layer.names.mlp_out,
        shared_post_norm=Stored(f"{_LAYER}.post_feedforward_layernorm_1"),
    )
    return replace(layer, ffn=replace(layer.ffn, size=size, experts=experts), names=names)


def _with_input(layer: LayerSpec, size: int, index: int, n_layers: int) -> LayerSpec:
    """One projection has the rows of all the layers."""
    rows = tuple(range(index * size, (index + 1) * size))
    names = replace(
        layer.names,
        input_projection=Stored("model.per_layer_model_projection", order=rows, rows=n_layers * size),
        input_norm=Stored("model.per_layer_projection_norm", factor=0.5**0.5),
        input_gate=Stored(f"{_LAYER}.per_layer_input_gate"),
        input_out=Stored(f"{_LAYER}.per_layer_projection"),
        input_post_norm=Stored(f"{_LAYER}.post_per_layer_input_norm"),
    )
    return replace(layer, names=names, input_size=size)
