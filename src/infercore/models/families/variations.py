"""Changes to a Llama's spec that several families share."""

from collections.abc import Callable
from dataclasses import replace

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.names import Stored
from infercore.models.spec import DecoderSpec, ExpertsSpec

_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


def with_window(spec: DecoderSpec, config: Config, is_local: Callable[[int], bool] = lambda _: True) -> DecoderSpec:
    """Give `sliding_window` to the layers that `layer_types` names, or without that list, that `is_local` does."""
    kinds = config.get("layer_types")
    if kinds is None:
        local = frozenset(filter(is_local, range(spec.n_layers)) if config.get("sliding_window") else ())
    elif isinstance(kinds, list) and len(kinds) == spec.n_layers:
        local = frozenset(
            i for i, kind in enumerate(kinds) if Config({"layer_types": kind}).choice("layer_types", _LAYER_TYPES, "")
        )
    else:
        raise ModelError(f"config.json needs a list of {spec.n_layers} for layer_types.")
    if not local:
        return spec
    return replace(
        spec, local_attention=replace(spec.attention, window=config.count("sliding_window")), local_layers=local
    )


def with_head_norms(spec: DecoderSpec) -> DecoderSpec:
    query, key = (Stored(f"model.layers.{{layer}}.self_attn.{part}_norm") for part in "qk")
    return replace(spec, names=replace(spec.names, query_norm=query, key_norm=key))


def with_experts(
    spec: DecoderSpec, experts: ExpertsSpec, size: int, block: str, names: tuple[str, str, str]
) -> DecoderSpec:
    """`block` holds the router and the experts, and `names` are those of an expert's gate, up and down."""
    if experts.chosen > experts.count:
        raise ModelError(f"config.json has num_experts_per_tok {experts.chosen}, of only {experts.count} experts.")
    block = f"model.layers.{{layer}}.{block}"
    gate, up, down = (Stored(f"{block}.experts.{{expert}}.{name}") for name in names)
    return replace(
        spec,
        mlp=replace(spec.mlp, size=size, experts=experts),
        names=replace(spec.names, router=Stored(f"{block}.gate"), mlp_in=(gate, up), mlp_out=down),
    )
