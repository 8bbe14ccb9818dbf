"""Multi-head latent attention. No key or value is ever expanded: the queries and the results are."""

from dataclasses import replace

import torch
from torch import Tensor

from infercore.models import LatentAttentionSpec, NormSpec
from infercore_torch.kernels import Kernels
from infercore_torch.layers import Caches
from infercore_torch.packing import place
from infercore_torch.precision import Precision
from infercore_torch.weights import LayerLoader, Norm

PER_HEAD = ("key_up", "value_up")
"""A small matrix for each head. They stay floats at any precision, so that one batched matmul takes all the heads."""


def per_head_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Many CPUs only emulate 16-bit floats."""
    return torch.float32 if device.type == "cpu" else precision.dtype


class LatentAttentionLayer:
    def __init__(self, spec: LatentAttentionSpec, load: LayerLoader, kernels: Kernels) -> None:
        def norm(name: str) -> Norm:
            return replace(load.norm(name), spec=NormSpec("rms", spec.epsilon))

        def per_head(name: str) -> Tensor:
            arena = load.loader.arena
            matrix = place(load.read(name), per_head_dtype(load.loader.precision, arena.device), arena)
            return matrix.view(spec.heads, -1, matrix.shape[1]).mT

        self._spec, self._index, self._kernels = spec, load.index, kernels
        self._qkv, self._key_norm, self._out = load.matmul("qkv"), norm("key_norm"), load.matmul("attention_out")
        self._query = (norm("query_norm"), load.matmul("query_up")) if spec.query_rank else None
        self._key_up, self._value_up = map(per_head, PER_HEAD)

    def __call__(self, x: Tensor, caches: Caches) -> Tensor:
        spec, rope, projected = self._spec, self._spec.rope_dim, self._qkv(x)
        queries, key = projected[:, : -spec.key_size], projected[:, -spec.key_size :]
        if self._query is not None:
            norm, query_up = self._query
            queries = query_up(self._normed(queries, norm))
        queries, heads = queries.unflatten(1, (spec.heads, -1)), x.new_empty(len(x), spec.heads + 1, spec.key_size)
        heads[:, :-1, :rope], heads[:, :-1, rope:] = queries[..., :rope], _by_head(queries[..., rope:], self._key_up)
        heads[:, -1, :rope], heads[:, -1, rope:] = key[:, :rope], self._normed(key[:, rope:], self._key_norm)
        latents = caches.attend(self._index, heads.flatten(1), None, None).unflatten(1, (spec.heads, -1))
        return self._out(_by_head(latents, self._value_up).to(x.dtype).flatten(1).contiguous())

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        return self._kernels.add_norm(x.float().contiguous(), None, norm)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `[T, heads, in]` by `[heads, in, out]`."""
    return torch.bmm(x.transpose(0, 1).to(matrices.dtype), matrices).transpose(0, 1)
