"""The feed-forward networks: a dense MLP, and MoE with or without a shared expert."""

import math
from collections.abc import Callable

import mlx.core as mx

from infercore.models import ExpertsSpec, MlpSpec
from infercore_mlx.weights import Loader

_WORTH_SORTING = 64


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


class MoE:
    """The experts' matrices are stacked, and routing stays on the device."""

    def __init__(self, spec: MlpSpec, experts: ExpertsSpec, load: Loader) -> None:
        self._spec, self._experts, self._router = spec, experts, load.floats("router")
        self._in, self._out = (load.stack(name, experts.count) for name in ("mlp_in", "mlp_out"))
        self._shared = (Mlp(spec, load, "shared"), load.floats("shared_gate")) if experts.shared_size else None

    def __call__(self, x: mx.array) -> mx.array:
        count, exact = self._experts.chosen, x.astype(mx.float32)
        shares = mx.softmax(exact @ self._router.T, axis=1)
        chosen = mx.argpartition(-shares, count - 1, axis=1)[:, :count]
        shares = mx.take_along_axis(shares, chosen, axis=1)
        if self._experts.renormalise:
            shares = shares / shares.sum(axis=1, keepdims=True)
        sorts = chosen.size >= _WORTH_SORTING  # then an expert's weights are read once for all its positions
        order = mx.argsort(chosen.flatten()) if sorts else mx.arange(chosen.size)
        experts = chosen.flatten()[order]
        inner = _activate(self._spec, self._in.routed(x[order // count, None], experts, sorts))
        results = self._out.routed(inner, experts, sorts)
        results = results[mx.argsort(order)] if sorts else results
        total = (results.reshape(len(x), count, -1) * shares[..., None]).sum(axis=1)
        if self._shared is None:
            return total
        shared, gate = self._shared
        return total + mx.sigmoid(exact @ gate.T) * shared(x)


def _activate(spec: MlpSpec, inner: mx.array) -> mx.array:
    if not spec.gated:
        return _ACTIVATIONS[spec.activation](inner)
    gate, up = mx.split(inner, 2, axis=-1)
    return _ACTIVATIONS[spec.activation](gate) * up
