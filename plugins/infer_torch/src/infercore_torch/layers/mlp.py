"""A dense MLP, which is also what each expert is."""

from dataclasses import dataclass

from torch import Tensor

from infercore.models import MlpSpec
from infercore_torch.kernels import Kernels
from infercore_torch.matmul import Matmul


@dataclass(frozen=True)
class Mlp:
    spec: MlpSpec
    first: Matmul
    second: Matmul
    kernels: Kernels

    def __call__(self, x: Tensor) -> Tensor:
        return self.second(self.kernels.activate(self.first(x), self.spec))
