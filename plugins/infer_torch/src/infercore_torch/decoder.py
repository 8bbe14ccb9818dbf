"""The one model path, for every family, device and layer range."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from infercore import Shard
from infercore.models import AttentionSpec, LayerSpec
from infercore_torch.devices import return_unused_memory
from infercore_torch.kernels import Kernels
from infercore_torch.layers import Caches
from infercore_torch.layers.attention import AttentionLayer
from infercore_torch.layers.delta_net import DeltaNetLayer
from infercore_torch.layers.mlp import Mlp
from infercore_torch.layers.moe import Moe
from infercore_torch.weights import LayerLoader, Loader, Norm


@dataclass(frozen=True)
class _Layer:
    """None is what the layer lacks."""

    mixer_norm: Norm
    mixer: Callable[[Tensor, Caches], Tensor]
    mixer_post_norm: Norm | None
    ffn_norm: Norm | None
    ffn: Callable[[Tensor], Tensor]
    ffn_post_norm: Norm | None


class Decoder:
    """One shard's weights, and the pass through them."""

    def __init__(self, loader: Loader[Any], shard: Shard, kernels: Kernels) -> None:
        self.spec, self._kernels = loader.checkpoint.spec, kernels
        # The largest tensors come first, while there is the most room for the copy that is read from disk.
        self.ends = loader.ends(shard)
        self._layers = [_layer(self.spec.layers[i], LayerLoader(loader, i), kernels) for i in shard.layers]

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the first shard's residual stream."""
        assert self.ends.embedding is not None
        residual = self.ends.embedding(tokens)
        if self.spec.embedding_scale != 1:
            residual *= self.spec.embedding_scale
        if self.ends.positions is not None:
            residual += self.ends.positions.index_select(0, positions)
        return residual

    def run(self, residual: Tensor, caches: Caches, wanted: Tensor | None) -> Tensor:
        """Carry float32 `residual` `[T, H]` through the layers, in place.

        The last shard returns the logits of the positions in `wanted`, or of all if that is None.
        The others return the residual stream.
        """
        add_norm = self._kernels.add_norm
        update = None  # each block's result joins the stream inside the next norm
        for layer in self._layers:
            x = add_norm(residual, update, layer.mixer_norm)
            update = self._after(layer.mixer(x, caches), layer.mixer_post_norm)
            if layer.ffn_norm is None:
                residual.add_(update)
            else:
                x = add_norm(residual, update, layer.ffn_norm)
            update = self._after(layer.ffn(x), layer.ffn_post_norm)
        assert update is not None
        if self.ends.head is None:
            return residual.add_(update)
        if wanted is not None:
            if len(wanted) == 0:
                return residual.new_empty(0, 0)
            residual, update = residual.index_select(0, wanted), update.index_select(0, wanted)
        norm, head = self.ends.head
        return head(add_norm(residual, update, norm))

    def _after(self, update: Tensor, norm: Norm | None) -> Tensor:
        return update if norm is None else self._kernels.add_norm(update.float(), None, norm)


def _layer(spec: LayerSpec, load: LayerLoader, kernels: Kernels) -> _Layer:
    def post_norm(name: str) -> Norm | None:  # its result joins the float32 stream, and may not fit float16
        return replace(load.norm(name), dtype=torch.float32) if load.has(name) else None

    return_unused_memory(load.loader.arena.device)
    mixer, ffn = spec.mixer, spec.ffn
    return _Layer(
        mixer_norm=load.norm("attention_norm"),
        mixer=AttentionLayer(mixer, load) if isinstance(mixer, AttentionSpec) else DeltaNetLayer(mixer, load, kernels),
        mixer_post_norm=post_norm("attention_post_norm"),
        ffn_norm=load.norm("mlp_norm") if load.has("mlp_norm") else None,
        ffn=Moe(ffn, ffn.experts, load) if ffn.experts else Mlp(load.matmul("mlp_in", ffn), load.matmul("mlp_out")),
        ffn_post_norm=post_norm("mlp_post_norm"),
    )
