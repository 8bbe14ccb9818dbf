"""Gated DeltaNet."""

from torch import Tensor

from infercore.models import GatedDeltaNetSpec
from infercore_torch.delta_rule import DeltaRule
from infercore_torch.kernels import Kernels
from infercore_torch.layers import Caches
from infercore_torch.weights import LayerLoader


class DeltaNetLayer:
    """`rates` stays in float32 at any precision. It is small, and an error in a decay compounds."""

    def __init__(self, spec: GatedDeltaNetSpec, load: LayerLoader, kernels: Kernels) -> None:
        self._index, self._kernels = load.index, kernels
        self._qkv, self._gate, self._out = map(load.matmul, ("qkv", "gate", "attention_out"))
        self._rates, self._norm = load.floats(load.read("rates")), load.norm("state_norm")
        self._rule = DeltaRule(
            spec,
            conv=load.floats(load.read("conv")[:, 0].T),
            decay_scale=load.floats(load.read("decay_log")).exp_().neg_(),
            decay_bias=load.floats(load.read("decay_bias")),
        )

    def __call__(self, x: Tensor, caches: Caches) -> Tensor:
        mixed = caches.recur(self._index, self._qkv(x), x.float() @ self._rates.T, self._rule)
        return self._out(self._kernels.gated_norm(mixed, self._gate(x), self._norm))
