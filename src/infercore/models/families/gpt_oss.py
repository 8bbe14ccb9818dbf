"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from infercore.models.config import Config
from infercore.models.families import llama
from infercore.models.families.variations import with_experts, with_window
from infercore.models.layers import ExpertsSpec
from infercore.models.names import Stored
from infercore.models.spec import DecoderSpec

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "sliding_window": 128,
    "rope_theta": 150_000,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
_ROPE = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
_LAYER = "model.layers.{layer}"


def read(config: Config) -> DecoderSpec:
    config.require("swiglu_limit", 7)
    config = config.with_defaults(**_DEFAULTS).with_values(rope_parameters=config.get("rope_parameters", _ROPE))
    spec = with_window(llama.read(config), config, lambda layer: layer % 2 == 0)
    count = config.count("num_local_experts", config.get("num_experts", 128))
    experts = ExpertsSpec(count=count, chosen=config.count("num_experts_per_tok", 4), renormalise=True)
    spec = with_experts(spec, experts, spec.mlp.size, "mlp", ("gate_proj", "up_proj", "down_proj"))
    rows = 2 * spec.mlp.size
    gate, up = (
        replace(_stack("gate_up", name), order=tuple(range(first, rows, 2)), rows=rows)  # their rows alternate
        for first, name in enumerate(("gate", "up"))
    )
    router = Stored(f"{_LAYER}.mlp.router", bias=True)
    names = replace(spec.names, router=router, mlp_in=(gate, up), mlp_out=_stack("down", "down"))
    spec = replace(spec, mlp=replace(spec.mlp, activation="swiglu_oai"), names=names)
    sinks = Stored(f"{_LAYER}.self_attn.sinks", suffix="")
    return spec.with_layers(replace(layer, names=replace(layer.names, sinks=sinks)) for layer in spec.layers)


def _stack(name: str, in_mlx: str) -> Stored:
    other = Stored(f"{_LAYER}.mlp.experts.{in_mlx}_proj", bias=True, stacked=True)
    return Stored(
        f"{_LAYER}.mlp.experts.{name}_proj",
        bias=True,
        transposed=True,
        suffix="",
        bias_suffix="_bias",
        stacked=True,
        alternatives=(other,),
    )
