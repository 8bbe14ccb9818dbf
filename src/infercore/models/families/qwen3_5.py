"""Qwen3.5 and 3.6, dense and MoE: Gated DeltaNet in three layers of four, and gated attention in the fourth."""

from dataclasses import replace

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import per_layer, with_experts, with_gains_less_one, with_head_norms
from infercore.models.layers import ExpertsSpec, LayerSpec
from infercore.models.mixers import GatedDeltaNetSpec
from infercore.models.names import Stored
from infercore.models.spec import DecoderSpec

_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25}
_IS_LINEAR = {"full_attention": False, "linear_attention": True}
_LAYER = "model.layers.{layer}"


def read(config: Config) -> DecoderSpec:
    return _hybrid(_uniform(config.with_defaults(num_key_value_heads=4)), config)


def read_moe(config: Config) -> DecoderSpec:
    size = config.count("moe_intermediate_size", 512)
    experts = ExpertsSpec(
        count=config.count("num_experts", 256), chosen=config.count("num_experts_per_tok", 8), renormalise=True
    )
    spec = _uniform(config.with_defaults(num_key_value_heads=2).with_values(intermediate_size=size))
    spec = _hybrid(with_experts(spec, experts, size, "mlp", ("gate_proj", "up_proj", "down_proj")), config)
    experts = replace(experts, shared_size=config.count("shared_expert_intermediate_size", 512))
    gate, up, down = (Stored(f"{_LAYER}.mlp.shared_expert.{part}_proj") for part in ("gate", "up", "down"))
    return spec.with_layers(
        replace(
            layer,
            ffn=replace(layer.ffn, experts=experts),
            names=replace(
                layer.names,
                shared_in=(gate, up),
                shared_out=down,
                shared_gate=Stored(f"{_LAYER}.mlp.shared_expert_gate"),
            ),
        )
        for layer in spec.layers
    )


def _uniform(config: Config) -> DecoderSpec:
    """Its RoPE has sections for the axes of images, which for text all have the same position."""
    config.require("mlp_bias", False)
    config.require("attn_output_gate", True)
    spec = with_gains_less_one(with_head_norms(llama.read(config.with_defaults(**_DEFAULTS), turns_in_part=True)))
    return replace(spec, names=replace(spec.names, wrapped_prefix="model.language_model."))


def _hybrid(spec: DecoderSpec, config: Config) -> DecoderSpec:
    period = config.count("full_attention_interval", 4)
    is_linear = per_layer(config, "layer_types", spec.n_layers, _IS_LINEAR, lambda layer: (layer + 1) % period > 0)
    kinds = _gated_attention(spec), _delta_net(spec, config)
    return spec.with_layers(kinds[each] for each in is_linear)


def _gated_attention(spec: DecoderSpec) -> LayerSpec:
    """`q_proj` has each head's query and then its gate."""
    layer, size, rows = spec.layers[0], spec.attention.head_dim, 2 * spec.attention.query_size
    both, *keys_and_values = layer.names.qkv
    query, gate = (
        replace(both, order=tuple(row for row in range(rows) if row // size % 2 == half), rows=rows) for half in (0, 1)
    )
    return replace(layer, names=replace(layer.names, qkv=(query, *keys_and_values), gate=gate))


def _delta_net(spec: DecoderSpec, config: Config) -> LayerSpec:
    if spec.mlp.activation != "silu":
        raise ModelError(f"config.json has hidden_act {config.get('hidden_act')!r}, and Gated DeltaNet has only silu.")
    mixer = GatedDeltaNetSpec(
        key_heads=config.count("linear_num_key_heads", 16),
        value_heads=config.count("linear_num_value_heads", 32),
        key_dim=config.count("linear_key_head_dim", 128),
        value_dim=config.count("linear_value_head_dim", 128),
        conv_size=config.count("linear_conv_kernel_dim", 4, least=2),
    )
    if mixer.value_heads % mixer.key_heads:
        raise ModelError(
            f"config.json has {mixer.value_heads} linear value heads, which {mixer.key_heads} key heads cannot share."
        )
    layer, block = spec.layers[0], f"{_LAYER}.linear_attn"
    names = replace(
        layer.names,
        qkv=(Stored(f"{block}.in_proj_qkv"),),
        query_norm=None,
        key_norm=None,
        gate=Stored(f"{block}.in_proj_z"),
        rates=(Stored(f"{block}.in_proj_b"), Stored(f"{block}.in_proj_a")),
        conv=Stored(f"{block}.conv1d"),
        decay_log=Stored(f"{block}.A_log", suffix=""),
        decay_bias=Stored(f"{block}.dt_bias", suffix=""),
        state_norm=Stored(f"{block}.norm"),
        attention_out=Stored(f"{block}.out_proj"),
    )
    return replace(layer, mixer=mixer, names=names)
