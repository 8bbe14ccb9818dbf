"""The one model path, for every family, device and layer range."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from infercore import Shard
from infercore.models import AttentionSpec, LatentAttentionSpec, LayerSpec
from infercore_torch.devices import return_unused_memory
from infercore_torch.group import ProcessGroup
from infercore_torch.kernels import Kernels
from infercore_torch.layers import Caches
from infercore_torch.layers.attention import AttentionLayer
from infercore_torch.layers.delta_net import DeltaNetLayer
from infercore_torch.layers.latent_attention import LatentAttentionLayer
from infercore_torch.layers.mlp import Mlp
from infercore_torch.layers.moe import Moe
from infercore_torch.layers.token_input import InputBlock, TokenInputs
from infercore_torch.weights import LayerLoader, Loader, Norm


@dataclass(frozen=True)
class _Layer:
    """None is what the layer lacks."""

    mixer_norm: Norm
    mixer: Callable[[Tensor, Caches], Tensor]
    mixer_post_norm: Norm | None
    ffn_norm: Norm | None
    ffn: Mlp | Moe
    ffn_post_norm: Norm | None
    input_block: InputBlock | None
    scale: float | None


class Decoder:
    """One shard's weights, and the pass through them."""

    def __init__(self, loader: Loader[Any], shard: Shard, kernels: Kernels, group: ProcessGroup | None = None) -> None:
        self.spec, self._kernels = loader.checkpoint.spec, kernels
        self._summed: Callable[[Tensor], Tensor] = group.all_reduce if group else lambda whole: whole
        # The largest tensors come first, while there is the most room for the copy that is read from disk.
        self.ends = loader.ends(shard)
        if group and (head := self.ends.head):
            self.ends = replace(self.ends, head=(head[0], group.gathering(head[1], self.spec.head_rows)))
        self._layers = [
            _layer(self.spec.layers[index], place, LayerLoader(loader, index), kernels)
            for place, index in enumerate(shard.layers)
        ]
        self.inputs = TokenInputs(loader.checkpoint, shard) if "layer_inputs" in self.spec.features else None

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the first shard's residual stream."""
        assert self.ends.embedding is not None
        residual = self.ends.embedding(tokens)
        if self.spec.embedding_scale != 1:
            residual *= self.spec.embedding_scale
        if self.ends.positions is not None:
            residual += self.ends.positions.index_select(0, positions)
        return residual

    def run(self, residual: Tensor, caches: Caches, wanted: Tensor | None, inputs: Tensor | None) -> Tensor:
        """Carry float32 `residual` `[T, H]` through the layers, in place. `inputs` are from any `self.inputs`.

        The last shard returns the logits of the positions in `wanted`, or of all if that is None.
        The others return the residual stream.
        """
        add_norm = self._add_and_keep_norm if self.spec.normed_stream else self._kernels.add_norm
        update = None  # each block's result joins the stream inside the next norm
        for layer in self._layers:
            x = add_norm(residual, update, layer.mixer_norm)
            update = self._after(self._summed(layer.mixer(x, caches)), layer.mixer_post_norm)
            if layer.ffn_norm is None:
                residual.add_(update)
            else:
                x = add_norm(residual, update, layer.ffn_norm)
            ffn = layer.ffn
            update = ffn(x, residual, self._summed) if isinstance(ffn, Moe) else self._summed(ffn(x))
            update = self._after(update, layer.ffn_post_norm)
            if layer.input_block is not None:
                assert inputs is not None
                update = layer.input_block(residual.add_(update), inputs)
            if layer.scale is not None:
                residual.add_(update).mul_(layer.scale)
                update = None
        if self.ends.head is None:
            return residual if update is None else residual.add_(update)
        if wanted is not None:
            if len(wanted) == 0:
                return residual.new_empty(0, 0)
            residual = residual.index_select(0, wanted)
            update = None if update is None else update.index_select(0, wanted)
        norm, head = self.ends.head
        logits, cap = head(add_norm(residual, update, norm)), self.spec.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def close(self) -> None:
        if self.inputs is not None:
            self.inputs.close()

    def _add_and_keep_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        normed = self._kernels.add_norm(residual, update, replace(norm, dtype=torch.float32))
        residual.copy_(normed)
        return normed.to(norm.dtype)

    def _after(self, update: Tensor, norm: Norm | None) -> Tensor:
        return update if norm is None else self._kernels.add_norm(update.float(), None, norm)


def _layer(spec: LayerSpec, place: int, load: LayerLoader, kernels: Kernels) -> _Layer:
    def post_norm(name: str) -> Norm | None:  # its result joins the float32 stream, and may not fit float16
        return load.wide_norm(name) if load.has(name) else None

    return_unused_memory(load.loader.arena.device)
    return _Layer(
        mixer_norm=load.norm("attention_norm"),
        mixer=_mixer(spec, load, kernels),
        mixer_post_norm=post_norm("attention_post_norm"),
        ffn_norm=load.norm("mlp_norm") if load.has("mlp_norm") else None,
        ffn=_ffn(spec, load, kernels),
        ffn_post_norm=post_norm("mlp_post_norm"),
        input_block=InputBlock(spec, place, load, kernels) if spec.input_size else None,
        scale=float(load.read("layer_scale")[0]) if load.has("layer_scale") else None,
    )


def _mixer(spec: LayerSpec, load: LayerLoader, kernels: Kernels) -> Callable[[Tensor, Caches], Tensor]:
    if isinstance(spec.mixer, AttentionSpec):
        return AttentionLayer(spec.mixer, load)
    if isinstance(spec.mixer, LatentAttentionSpec):
        return LatentAttentionLayer(spec.mixer, load, kernels)
    return DeltaNetLayer(spec.mixer, load, kernels)


def _ffn(spec: LayerSpec, load: LayerLoader, kernels: Kernels) -> Mlp | Moe:
    if spec.ffn.experts:
        return Moe(spec.ffn, spec.ffn.experts, load, kernels)
    return Mlp(load.matmul("mlp_in", spec.ffn), load.matmul("mlp_out"))
