"""Changes to a Llama's spec that several families share."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.layers import ExpertsSpec
from infercore.models.names import NORMS, Stored, WeightNames
from infercore.models.spec import DecoderSpec

LAYER_TYPES = {"full_attention": False, "sliding_attention": True}


def per_layer(
    config: Config, name: str, count: int, choices: Mapping[Any, bool], default: Callable[[int], bool]
) -> list[bool]:
    """Read a list that has one of `choices` for each layer."""
    if (listed := config.get(name)) is None:
        return list(map(default, range(count)))
    if not isinstance(listed, list) or len(listed) != count:
        raise ModelError(f"config.json needs a list of {count} for {name}.")
    for item in (item for item in listed if item not in list(choices)):
        raise ModelError(f"config.json has {name} {item!r}. infercore supports: {', '.join(map(str, choices))}.")
    return [choices[item] for item in listed]


def text_part(config: Config, *, is_tied: bool = False) -> Config:
    """Return the config of a multimodal model's text. Its other parts are left unread."""
    if (text := config.section("text_config")) is None:
        raise ModelError("config.json needs a text_config.")
    name = "tie_word_embeddings"
    return text.with_values(**{name: config.get(name, text.get(name, is_tied))})


def changed(names: WeightNames, which: tuple[str, ...], change: Callable[[Stored], Stored]) -> WeightNames:
    def each(stored: Stored | tuple[Stored, ...]) -> Stored | tuple[Stored, ...]:
        return tuple(map(change, stored)) if isinstance(stored, tuple) else change(stored)

    return replace(names, **{name: each(getattr(names, name)) for name in which if names.parts(name)})  # type: ignore[arg-type]


def with_gains_less_one(spec: DecoderSpec) -> DecoderSpec:
    """Each norm's gain is 1 more than what is stored."""
    return replace(spec, names=changed(spec.names, (*NORMS, "final_norm"), lambda part: replace(part, offset=1)))


def with_window(spec: DecoderSpec, config: Config, is_local: Callable[[int], bool] = lambda _: True) -> DecoderSpec:
    """Give `sliding_window` to the layers that `layer_types` names, or without that list, that `is_local` does."""
    has_window = bool(config.get("sliding_window"))
    kinds = per_layer(config, "layer_types", spec.n_layers, LAYER_TYPES, lambda layer: has_window and is_local(layer))
    local = frozenset(layer for layer, kind in enumerate(kinds) if kind)
    if not local:
        return spec
    return replace(
        spec, local_attention=replace(spec.attention, window=config.count("sliding_window")), local_layers=local
    )


def with_head_norms(spec: DecoderSpec) -> DecoderSpec:
    query, key = (Stored(f"model.layers.{{layer}}.self_attn.{part}_norm") for part in "qk")
    return replace(spec, names=replace(spec.names, query_norm=query, key_norm=key))


def with_post_norms(spec: DecoderSpec) -> DecoderSpec:
    """As Gemma names them."""
    after_attention, before, after = (
        Stored(f"model.layers.{{layer}}.{name}_layernorm")
        for name in ("post_attention", "pre_feedforward", "post_feedforward")
    )
    names = replace(spec.names, attention_post_norm=after_attention, mlp_norm=before, mlp_post_norm=after)
    return replace(spec, names=names)


def with_experts(
    spec: DecoderSpec, experts: ExpertsSpec, size: int, block: str, names: tuple[str, str, str]
) -> DecoderSpec:
    """`block` holds the router and the experts, and `names` are those of an expert's gate, up and down."""
    if experts.chosen > experts.count:
        raise ModelError(f"config.json has num_experts_per_tok {experts.chosen}, of only {experts.count} experts.")
    block = f"model.layers.{{layer}}.{block}"
    stacks = stacked_experts(f"{block}.experts", f"{block}.switch_mlp", size)
    gate, up, down = (
        Stored(f"{block}.experts.{{expert}}.{name}", alternatives=each)
        for name, each in zip(names, stacks, strict=True)
    )
    return replace(
        spec,
        mlp=replace(spec.mlp, size=size, experts=experts),
        names=replace(spec.names, router=Stored(f"{block}.gate"), mlp_in=(gate, up), mlp_out=down),
    )


def stacked_experts(fused: str, switch: str, size: int) -> list[tuple[Stored, Stored]]:
    """Return the gate, up and down of all the experts, as `transformers` fuses them and as mlx-lm stacks them."""
    both = Stored(f"{fused}.gate_up_proj", suffix="", stacked=True, rows=2 * size)
    halves = (replace(both, order=tuple(range(start, start + size))) for start in (0, size))
    own = *halves, Stored(f"{fused}.down_proj", suffix="", stacked=True)
    others = (Stored(f"{switch}.{name}_proj", stacked=True) for name in ("gate", "up", "down"))
    return list(zip(own, others, strict=True))


def wrapped(spec: DecoderSpec) -> DecoderSpec:
    """Its tensors may be those of a multimodal model's text, in either of the two layouts that are published."""
    names = replace(spec.names, wrapped_prefix="model.language_model.", outer_prefix="language_model.")
    return replace(spec, names=names)
