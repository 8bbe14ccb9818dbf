"""A mixture of experts (MoE), with any shared expert."""

from dataclasses import replace

from torch import Tensor

from infercore.models import ExpertsSpec, MlpSpec
from infercore_torch.layers.mlp import Mlp
from infercore_torch.weights import LayerLoader


class Moe:
    """The router stays in float32 at any precision, since a small error there chooses another expert."""

    def __init__(self, mlp: MlpSpec, spec: ExpertsSpec, load: LayerLoader) -> None:
        self._router, self._experts = load.floats(load.read("router")), load.loader.experts(load.index, mlp, spec)
        self._shared = None
        if spec.shared_size:
            shared = Mlp(load.matmul("shared_in", replace(mlp, size=spec.shared_size)), load.matmul("shared_out"))
            self._shared = shared, load.floats(load.read("shared_gate"))

    def __call__(self, x: Tensor) -> Tensor:
        wide = x.float()
        mixed = self._experts(x, wide @ self._router.T)
        if self._shared is None:
            return mixed
        mlp, gate = self._shared
        return mixed.addcmul_(mlp(x), (wide @ gate.T).sigmoid_())
