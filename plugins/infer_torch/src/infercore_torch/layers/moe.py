"""A mixture of experts (MoE), with any shared expert."""

from dataclasses import replace

import torch
from torch import Tensor

from infercore.models import ExpertsSpec, MlpSpec
from infercore_torch.kernels import Kernels
from infercore_torch.layers.mlp import Mlp
from infercore_torch.weights import LayerLoader


class Moe:
    """The host reads which experts were chosen and launches only those, so no CUDA graph can hold this."""

    def __init__(self, mlp: MlpSpec, spec: ExpertsSpec, load: LayerLoader, kernels: Kernels) -> None:
        self._spec, self._router = spec, load.floats(load.read("router"))
        self._experts = [
            Mlp(mlp, load.matmul("mlp_in", expert), load.matmul("mlp_out", expert), kernels)
            for expert in range(spec.count)
        ]
        self._shared = None
        if spec.shared_size:
            shared = Mlp(
                replace(mlp, size=spec.shared_size), load.matmul("shared_in"), load.matmul("shared_out"), kernels
            )
            self._shared = shared, load.floats(load.read("shared_gate"))

    def __call__(self, x: Tensor) -> Tensor:
        spec, wide = self._spec, x.float()
        shares, chosen = (wide @ self._router.T).softmax(1).topk(spec.chosen)
        if spec.renormalise:
            shares /= shares.sum(1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)
        dealt = x.index_select(0, order // spec.chosen).split(torch.bincount(chosen.flatten().cpu()).tolist())
        results = torch.cat([self._experts[expert](rows) for expert, rows in enumerate(dealt) if len(rows)])
        results = results.index_select(0, order.argsort()).view(len(x), spec.chosen, -1)
        mixed = (results * shares[..., None]).sum(1)
        if self._shared is None:
            return mixed
        mlp, gate = self._shared
        return mixed.add_(mlp(x) * (wide @ gate.T).sigmoid_())
