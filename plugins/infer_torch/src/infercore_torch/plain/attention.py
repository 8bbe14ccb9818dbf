"""The plain path's attention, a row of a batch at a time."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from infercore.models import AttentionSpec
from infercore_torch.kernels.reference import softmax
from infercore_torch.mixers import AbsorbedSpec


def attend_both_ways(spec: AttentionSpec, lengths: list[int], qkv: Tensor) -> Tensor:
    """An encoder's attention, for `qkv` `[T, qkv_size]` that has rows of these `lengths` end to end."""
    rows = qkv.view(len(qkv), 3, 1, spec.heads, spec.head_dim).permute(1, 2, 3, 0, 4).split_with_sizes(lengths, 3)
    results = [scaled_dot_product_attention(q, k, v, scale=spec.scale)[0].transpose(0, 1) for q, k, v in rows]
    return torch.cat(results).flatten(1)


class RowAttention:
    """Attends with whatever `queries` `[T, heads, head_dim]` hold. The first of them sees `before` cached positions.

    Query heads that share a key head count as further positions, so no key is repeated. Latent attention has too many
    such heads to repeat a mask for, and broadcasts its key instead.
    """

    def __init__(self, spec: AttentionSpec, queries: Tensor, before: int) -> None:
        self._spec, self._length, self._queries = spec, len(queries), queries.transpose(0, 1)
        self._is_latent, self._mask = isinstance(spec, AbsorbedSpec), None
        self._grouped = 1, spec.heads if self._is_latent and self._length > 1 else spec.kv_heads, -1, spec.head_dim
        self._single = self._queries.view(self._grouped) if self._length == 1 else None
        if self._single is None:
            hidden = queries.new_full((self._length, before + self._length), -torch.inf)
            mask = hidden.triu(before + 1) + hidden.tril(before - (spec.window or hidden.shape[1]))
            self._mask = mask.repeat(spec.heads // self._grouped[1], 1)

    def __call__(self, keys: Tensor, values: Tensor, sinks: Tensor | None) -> Tensor:
        """Take `[1, kv_heads, S, head_dim]`, and return `[T, output_size]`."""
        spec = self._spec
        queries = self._queries.reshape(self._grouped) if self._single is None else self._single
        if sinks is not None:
            result = self._with_sinks(queries[0], keys[0], values[0], sinks)
        elif self._is_latent:  # the fused kernels need values as wide as the keys
            keys = keys.expand(-1, queries.shape[1], -1, -1)
            result = scaled_dot_product_attention(queries, keys, keys, self._mask, scale=spec.scale)
            result = result[..., -(spec.output_size // spec.heads) :]
        else:
            result = scaled_dot_product_attention(queries, keys, values, self._mask, scale=spec.scale)
        if self._single is not None:
            return result.reshape(1, -1)
        return result.reshape(spec.heads, self._length, -1).transpose(0, 1).reshape(self._length, -1)

    def _with_sinks(self, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor) -> Tensor:
        """No fused kernel has them. A prompt takes a key head at a time, so its scores are no larger than its mask."""
        sinks = sinks[:, None].expand(-1, self._length).reshape(len(keys), -1, 1)
        results, step = [], len(keys) if self._mask is None else 1
        for own in (slice(first, first + step) for first in range(0, len(keys), step)):
            scores = (queries[own].float() * self._spec.scale) @ keys[own].float().mT
            shares = softmax(scores if self._mask is None else scores.add_(self._mask), sinks[own])
            results.append(shares.to(values.dtype) @ values[own])
        return torch.cat(results)
