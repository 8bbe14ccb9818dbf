"""A dense MLP, which is also what each expert is."""

from dataclasses import dataclass

from torch import Tensor

from infercore_torch.matmul import Matmul


@dataclass(frozen=True)
class Mlp:
    """`first` includes the activation."""

    first: Matmul
    second: Matmul

    def __call__(self, x: Tensor) -> Tensor:
        return self.second(self.first(x))
