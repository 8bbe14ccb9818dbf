"""The feed-forward networks: a dense MLP, MoE with its router, and the one for per-layer inputs."""

import math
from collections.abc import Callable

import mlx.core as mx

from infercore.models import ExpertsSpec, MlpSpec
from infercore_mlx.weights import Loader

_WORTH_SORTING = 64
_OAI_LIMIT, _OAI_SLOPE = 7, 1.702
_LEAST_TOTAL = 1e-20  # sigmoids may all be 0


def silu(x: mx.array) -> mx.array:
    return x * mx.sigmoid(x)


_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "silu": silu,
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "relu": lambda x: mx.maximum(x, 0),
}


class Mlp:
    """Its matrices are `{name}_in` and `{name}_out`."""

    def __init__(self, spec: MlpSpec, load: Loader, name: str = "mlp") -> None:
        self._spec, self._in, self._out = spec, load.linear(f"{name}_in"), load.linear(f"{name}_out")

    def __call__(self, x: mx.array) -> mx.array:
        return self._out(_activate(self._spec, self._in(x)))


class Router:
    """Chooses each position's experts, in float32 and on the device."""

    def __init__(self, spec: ExpertsSpec, load: Loader) -> None:
        self._spec, self._logits = spec, load.exact("router")
        self._bias, self._scales = (
            load.floats(name) if load.has(name) else None for name in ("choice_bias", "expert_scales")
        )

    def __call__(self, x: mx.array) -> tuple[mx.array, mx.array]:
        """Return the experts `[T, chosen]`, and what each one's result is multiplied by."""
        spec, logits = self._spec, self._logits(x.astype(mx.float32))
        scores = mx.sigmoid(logits) if spec.scoring == "sigmoid" else mx.softmax(logits, axis=1)
        ranks = scores if self._bias is None else scores + self._bias
        if spec.chosen_groups < spec.groups:
            ranks = ranks.reshape(len(x), spec.groups, -1)
            merits = mx.topk(ranks, 2, axis=2).sum(axis=2, keepdims=True)
            left_out = mx.argsort(-merits, axis=1)[:, spec.chosen_groups :]
            ranks = mx.put_along_axis(ranks, left_out, mx.array(-math.inf), axis=1).reshape(len(x), -1)
        chosen = mx.argpartition(-ranks, spec.chosen - 1, axis=1)[:, : spec.chosen]
        shares = mx.take_along_axis(scores, chosen, axis=1)
        if spec.renormalise:
            shares = shares / (shares.sum(axis=1, keepdims=True) + _LEAST_TOTAL)
        if self._scales is not None:
            shares = shares * self._scales[chosen]
        return chosen, shares if spec.scale == 1 else shares * spec.scale


class MoE:
    """The experts' matrices are stacked."""

    def __init__(self, spec: MlpSpec, experts: ExpertsSpec, load: Loader) -> None:
        self._spec, self._router = spec, Router(experts, load)
        self._in, self._out = (load.stack(name, experts.count) for name in ("mlp_in", "mlp_out"))
        self._norms = (load.norm("router_norm"), load.norm("experts_norm")) if load.has("experts_norm") else None
        self._post_norm, self._shared_post_norm = map(load.any_norm, ("experts_post_norm", "shared_post_norm"))
        self._shared = Mlp(spec, load, "shared") if experts.shared_size else None
        self._shared_gate = load.exact("shared_gate") if load.has("shared_gate") else None

    def __call__(self, x: mx.array, residual: mx.array) -> mx.array:
        """`x` is the `mlp_norm` of the `residual` stream."""
        for_router, for_experts = (norm(residual) for norm in self._norms) if self._norms else (x, x)
        total = self._post_norm(self._routed(for_experts.astype(x.dtype), *self._router(for_router)))
        if self._shared is None:
            return total
        shared = self._shared(x)
        if self._shared_gate is not None:
            shared = mx.sigmoid(self._shared_gate(x.astype(mx.float32))) * shared
        return total + self._shared_post_norm(shared)

    def _routed(self, x: mx.array, chosen: mx.array, shares: mx.array) -> mx.array:
        count = chosen.shape[1]
        sorts = chosen.size >= _WORTH_SORTING  # then an expert's weights are read once for all its positions
        order = mx.argsort(chosen.flatten()) if sorts else mx.arange(chosen.size)
        experts = chosen.flatten()[order]
        inner = _activate(self._spec, self._in.routed(x[order // count, None], experts, sorts))
        results = self._out.routed(inner, experts, sorts)
        results = results[mx.argsort(order)] if sorts else results
        return (results.reshape(len(x), count, -1) * shares[..., None]).sum(axis=1)


class LayerInput:
    """The gated MLP through which a layer reads the token again, as `LayerSpec` defines it."""

    def __init__(self, spec: MlpSpec, load: Loader) -> None:
        self._activation, self._dtype = _ACTIVATIONS[spec.activation], load.dtype
        self._projection, self._gate, self._out = map(load.linear, ("input_projection", "input_gate", "input_out"))
        self._norm, self._post_norm = map(load.any_norm, ("input_norm", "input_post_norm"))

    def __call__(self, x: mx.array, embedded: mx.array, own: mx.array) -> mx.array:
        inner = self._activation(self._gate(x.astype(self._dtype))) * (self._norm(self._projection(embedded)) + own)
        return self._post_norm(self._out(inner.astype(self._dtype)))


def _activate(spec: MlpSpec, inner: mx.array) -> mx.array:
    if not spec.gated:
        return _ACTIVATIONS[spec.activation](inner)
    gate, up = mx.split(inner, 2, axis=-1)
    if spec.activation == "swiglu_oai":
        gate = mx.minimum(gate, _OAI_LIMIT)
        return gate * mx.sigmoid(_OAI_SLOPE * gate) * (mx.clip(up, -_OAI_LIMIT, _OAI_LIMIT) + 1)
    return _ACTIVATIONS[spec.activation](gate) * up
