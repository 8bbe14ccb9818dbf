"""The feed-forward network, dense or MoE, for c/ffn.c."""

from collections.abc import Mapping
from typing import Any

from infercore.models import LayerSpec, MlpSpec
from infercore_native.structures import ACTIVATIONS, Ffn, filled


def inner_size(spec: MlpSpec) -> int:
    """Return the size of its widest MLP."""
    return max(spec.size, spec.experts.shared_size if spec.experts else 0)


def scratch(layer: LayerSpec) -> int:
    """Return how many floats of `Pass.scratch` it needs for each position."""
    return inner_size(layer.ffn) + (layer.hidden_size + layer.ffn.experts.count if layer.ffn.experts else 0)


def described(spec: MlpSpec, weights: Mapping[str, Any]) -> Ffn:
    ffn = filled(Ffn, weights, activation=ACTIVATIONS[spec.activation], is_gated=spec.gated)
    if spec.experts:
        ffn.experts, ffn.chosen, ffn.renormalise = spec.experts.count, spec.experts.chosen, spec.experts.renormalise
    return ffn
