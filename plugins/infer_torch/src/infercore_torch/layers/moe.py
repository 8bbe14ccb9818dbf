"""A mixture of experts (MoE), with any shared expert."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor
from torch.nn import functional

from infercore.models import ExpertsSpec, MlpSpec
from infercore_torch.kernels import Kernels
from infercore_torch.layers.mlp import Mlp
from infercore_torch.matmul import RoutingRule
from infercore_torch.weights import LayerLoader


class Moe:
    """The router stays in float32 at any precision, since a small error there chooses another expert."""

    def __init__(self, mlp: MlpSpec, spec: ExpertsSpec, load: LayerLoader, kernels: Kernels) -> None:
        self._kernels, router = kernels, load.loader.checkpoint.weights.read("router", load.index)
        self._router = load.floats(router.weight), None if router.bias is None else load.floats(router.bias)
        rule = RoutingRule(spec, load.optional("choice_bias"), load.optional("expert_scales"))
        self._experts, self._shared = load.loader.experts(load.index, mlp, rule), None
        if spec.shared_size:
            self._shared = Mlp(load.matmul("shared_in", replace(mlp, size=spec.shared_size)), load.matmul("shared_out"))
        self._shared_gate = load.optional("shared_gate")
        self._own_norms = (load.wide_norm("router_norm"), load.norm("experts_norm")) if load.has("experts_norm") else ()
        self._post_norms = {
            name: load.wide_norm(name) for name in filter(load.has, ("experts_post_norm", "shared_post_norm"))
        }

    def __call__(self, x: Tensor, residual: Tensor, summed: Callable[[Tensor], Tensor]) -> Tensor:
        """`x` is the layer's norm of `residual`. `summed` adds up a group's parts, which must come before any norm."""
        wide, own = [self._kernels.add_norm(residual, None, norm) for norm in self._own_norms] or (x.float(), x)

        def after(part: Tensor, name: str) -> Tensor:
            return (
                self._kernels.add_norm(summed(part).float(), None, self._post_norms[name]) if self._post_norms else part
            )

        mixed = after(self._experts(own, functional.linear(wide, *self._router)), "experts_post_norm")
        if self._shared is not None:
            shared = after(self._shared(x), "shared_post_norm")
            if self._shared_gate is None:
                mixed.add_(shared)
            else:
                mixed.addcmul_(shared, ((x.float() if self._own_norms else wide) @ self._shared_gate.T).sigmoid_())
        return mixed if self._post_norms else summed(mixed)
