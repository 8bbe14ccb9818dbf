"""The one model path, for every family, device and layer range."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor

from infercore.models import MlpSpec
from infercore_torch.kernels import Kernels
from infercore_torch.weights import Weights

Attend: TypeAlias = Callable[[int, Tensor], Tensor]
"""Takes a layer's index in the shard and its fused query, key and value `[T, qkv_size]`, which it may overwrite.

It caches the keys and the values, and returns the attention's result `[T, query_size]`.
"""


@dataclass(frozen=True)
class Decoder:
    """It sees a batch as `T` flat positions. Only `attend` knows which sequence each belongs to."""

    weights: Weights
    mlp: MlpSpec
    kernels: Kernels

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the first shard's residual stream."""
        assert self.weights.embedding is not None
        residual = self.weights.embedding(tokens)
        if self.weights.positions is not None:
            residual += self.weights.positions.index_select(0, positions)
        return residual

    def run(self, residual: Tensor, attend: Attend, wanted: Tensor | None) -> Tensor:
        """Carry float32 `residual` `[T, H]` through the layers, in place.

        The last shard returns the logits of the positions in `wanted`, or of all if that is None.
        The others return the residual stream.
        """
        add_norm, activate = self.kernels.add_norm, self.kernels.activate
        update = None  # each block's result joins the stream inside the next norm
        for index, layer in enumerate(self.weights.layers):
            x = add_norm(residual, update, layer.attention_norm)
            update = layer.attention_out(attend(index, layer.qkv(x)))
            x = add_norm(residual, update, layer.mlp_norm)
            update = layer.mlp_out(activate(layer.mlp_in(x), self.mlp))
        assert update is not None
        if self.weights.head is None:
            return residual.add_(update)
        if wanted is not None:
            if len(wanted) == 0:
                return residual.new_empty(0, 0)
            residual, update = residual.index_select(0, wanted), update.index_select(0, wanted)
        norm, head = self.weights.head
        return head(add_norm(residual, update, norm))
