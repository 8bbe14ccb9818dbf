"""The block of a layer that reads the token again."""

import numpy as np
from torch import Tensor

from infercore import Shard
from infercore.contract import Array
from infercore.engine import LayerInputs
from infercore.models import Checkpoint, LayerSpec, MlpSpec
from infercore_torch.kernels import Kernels
from infercore_torch.weights import LayerLoader


class TokenInputs:
    """Reads each token's `width` numbers from disk: the `e` of `LayerSpec`, and then the `t` of each layer."""

    def __init__(self, checkpoint: Checkpoint, shard: Shard) -> None:
        spec, self._tables = checkpoint.spec, LayerInputs(checkpoint, shard)
        self.width = spec.hidden_size + sum(spec.layers[index].input_size for index in shard.layers)

    def of(self, tokens: Array) -> Array:
        embedded, own = self._tables.of(tokens)
        return np.concatenate([embedded, *own], 1)

    def close(self) -> None:
        self._tables.close()


class InputBlock:
    def __init__(self, spec: LayerSpec, place: int, load: LayerLoader, kernels: Kernels) -> None:
        """`place` is the layer's in its shard."""
        self._kernels, self._dtype, size = kernels, load.loader.precision.dtype, spec.input_size
        self._own = slice(spec.hidden_size + place * size, spec.hidden_size + (place + 1) * size)
        self._gate = load.matmul("input_gate", MlpSpec(size=size, activation=spec.ffn.activation, gated=False))
        self._projection, self._out = load.matmul("input_projection"), load.matmul("input_out")
        self._norm, self._post_norm = load.wide_norm("input_norm"), load.wide_norm("input_post_norm")

    def __call__(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """Return the stream's update. `inputs` are those of `TokenInputs`."""
        add_norm, embedded = self._kernels.add_norm, inputs[:, : residual.shape[1]].to(self._dtype).contiguous()
        own = add_norm(self._projection(embedded).float().contiguous(), None, self._norm).add_(inputs[:, self._own])
        gated = own.mul_(self._gate(residual.to(self._dtype))).to(self._dtype)
        return add_norm(self._out(gated).float(), None, self._post_norm)
