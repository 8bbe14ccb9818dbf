"""The one model path, for every family, device and layer range."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from infercore.models import DecoderSpec, ExpertsSpec
from infercore_torch.kernels import Kernels
from infercore_torch.weights import Layer, Norm, Weights

Attend: TypeAlias = Callable[[int, Tensor], Tensor]
"""Takes a layer's index in the shard and its fused query, key and value `[T, qkv_size]`, which it may overwrite.

It caches the keys and the values, and returns the attention's result `[T, query_size]`.
"""


@dataclass(frozen=True)
class Decoder:
    """It sees a batch as `T` flat positions. Only `attend` knows which sequence each belongs to."""

    weights: Weights
    spec: DecoderSpec
    kernels: Kernels

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the first shard's residual stream."""
        assert self.weights.embedding is not None
        residual = self.weights.embedding(tokens)
        if self.spec.embedding_scale != 1:
            residual *= self.spec.embedding_scale
        if self.weights.positions is not None:
            residual += self.weights.positions.index_select(0, positions)
        return residual

    def run(self, residual: Tensor, attend: Attend, wanted: Tensor | None) -> Tensor:
        """Carry float32 `residual` `[T, H]` through the layers, in place.

        The last shard returns the logits of the positions in `wanted`, or of all if that is None.
        The others return the residual stream.
        """
        add_norm = self.kernels.add_norm
        update = None  # each block's result joins the stream inside the next norm
        for index, layer in enumerate(self.weights.layers):
            x = add_norm(residual, update, layer.attention_norm)
            update = self._after(layer.attention_out(attend(index, self._qkv(layer, x))), layer.attention_post_norm)
            if layer.mlp_norm is None:
                residual.add_(update)
            else:
                x = add_norm(residual, update, layer.mlp_norm)
            experts = self.spec.mlp.experts
            update = self._after(self._mix(layer, x, experts) if experts else self._mlp(layer, x), layer.mlp_post_norm)
        assert update is not None
        if self.weights.head is None:
            return residual.add_(update)
        if wanted is not None:
            if len(wanted) == 0:
                return residual.new_empty(0, 0)
            residual, update = residual.index_select(0, wanted), update.index_select(0, wanted)
        norm, head = self.weights.head
        return head(add_norm(residual, update, norm))

    def _qkv(self, layer: Layer, x: Tensor) -> Tensor:
        qkv = layer.qkv(x)
        if (gains := layer.head_gains) is not None:
            heads = qkv.view(len(qkv), -1, gains.shape[1])[:, : len(gains)]
            heads.copy_(torch.rms_norm(heads.float(), gains.shape[1:], None, self.spec.norm.epsilon).mul_(gains))
        return qkv

    def _after(self, update: Tensor, norm: Norm | None) -> Tensor:
        return update if norm is None else self.kernels.add_norm(update.float(), None, norm)

    def _mlp(self, layer: Layer, x: Tensor, expert: int = 0) -> Tensor:
        first, second = layer.mlps[expert]
        return second(self.kernels.activate(first(x), self.spec.mlp))

    def _mix(self, layer: Layer, x: Tensor, spec: ExpertsSpec) -> Tensor:
        """The host reads which experts were chosen and launches only those, so no CUDA graph can hold this."""
        assert layer.router is not None
        shares, chosen = (x.float() @ layer.router.T).softmax(1).topk(spec.chosen)
        if spec.renormalise:
            shares /= shares.sum(1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)
        dealt = x.index_select(0, order // spec.chosen).split(torch.bincount(chosen.flatten().cpu()).tolist())
        results = torch.cat([self._mlp(layer, rows, expert) for expert, rows in enumerate(dealt) if len(rows)])
        results = results.index_select(0, order.argsort()).view(len(x), spec.chosen, -1)
        return (results * shares[..., None]).sum(1)
