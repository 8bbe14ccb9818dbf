"""The feed-forward network, dense or MoE, for c/ffn.c."""

from collections.abc import Mapping
from typing import Any

from infercore.models import LayerSpec, MlpSpec
from infercore_native.structures import ACTIVATIONS, Ffn, filled

_CHOICE_SIZE = 4  # a `Choice`, and the position in its slot


def inner_size(spec: MlpSpec) -> int:
    """Return the size of its widest MLP."""
    return max(spec.size, spec.experts.shared_size if spec.experts else 0)


def scratch(layer: LayerSpec) -> int:
    """Return how many floats of `Pass.scratch` it needs for each position."""
    if (experts := layer.ffn.experts) is None:
        return layer.ffn.size
    states = layer.hidden_size * (1 + bool(layer.names.experts_norm))
    return inner_size(layer.ffn) + states + experts.count + _CHOICE_SIZE * experts.chosen


def described(spec: MlpSpec, weights: Mapping[str, Any]) -> Ffn:
    ffn = filled(Ffn, weights, activation=ACTIVATIONS[spec.activation], is_gated=spec.gated)
    if experts := spec.experts:
        ffn.experts, ffn.chosen, ffn.renormalise = experts.count, experts.chosen, experts.renormalise
        ffn.groups, ffn.chosen_groups = experts.groups, experts.chosen_groups
        ffn.first_held, ffn.end_held = experts.held.start, experts.held.stop
        ffn.is_sigmoid, ffn.scale = experts.scoring == "sigmoid", experts.scale
    return ffn
