"""The plain path's KV cache, a tensor for each sequence and layer, and attention over it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from infercore import Row
from infercore.models import AttentionSpec
from infercore_torch.decoder import Attend
from infercore_torch.kernels.twins import rotate, turns

GROWTH = 64
"""A cache grows by this many positions. Copying it that often costs little beside reading it for every token."""


class ContiguousCache:
    """Each tensor is `[2, kv_heads, capacity, head_dim]`, keys first."""

    def __init__(
        self, spec: AttentionSpec, layers: int, rotary: Tensor | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._spec, self._rotary = spec, rotary
        self._empty = [torch.empty(2, spec.kv_heads, 0, spec.head_dim, dtype=dtype, device=device)] * layers
        self._caches: dict[str, list[Tensor]] = {}

    def attention(self, rows: Sequence[Row], positions: Tensor) -> Attend:
        """Make room for the rows, and return their attention."""
        spec, dtype = self._spec, self._empty[0].dtype
        for row in rows:
            self._fit(self._caches.setdefault(row.sequence_id, list(self._empty)), row.start, row.start + row.length)
        caches, masks = [self._caches[row.sequence_id] for row in rows], [self._mask(row) for row in rows]
        lengths = [row.length for row in rows]
        factors = None if self._rotary is None else turns(self._rotary, positions)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            heads = qkv.to(dtype).view(len(qkv), -1, spec.head_dim)
            if factors is not None:
                rotate(heads[:, : spec.heads + spec.kv_heads], *factors)
            parts = heads.split(lengths) if len(rows) > 1 else (heads,)
            results = [
                self._attend(part, cache[layer], row.start, mask)
                for part, cache, row, mask in zip(parts, caches, rows, masks, strict=True)
            ]
            return (torch.cat(results) if len(rows) > 1 else results[0]).to(qkv.dtype)

        return attend

    def copy(self, source: str, target: str, length: int) -> None:
        self._caches[target] = [_resized(cache, length, length) for cache in self._caches[source]]

    def move(self, source: str, target: str, length: int) -> None:
        self._fit(self._caches[source], length, length)
        self._caches[target] = self._caches.pop(source)

    def drop(self, sequence_id: str) -> None:
        self._caches.pop(sequence_id, None)

    def _attend(self, heads: Tensor, cache: Tensor, start: int, mask: Tensor | None) -> Tensor:
        """Query heads that share a key head are laid out as further positions, so no key is repeated."""
        spec, length = self._spec, len(heads)
        queries, new = heads.split_with_sizes((spec.heads, 2 * spec.kv_heads), 1)
        cache.narrow(2, start, length).copy_(new.view(length, 2, spec.kv_heads, -1).permute(1, 2, 0, 3))
        keys, values = cache.narrow(2, 0, start + length).chunk(2)
        queries = (queries if length == 1 else queries.transpose(0, 1)).reshape(1, spec.kv_heads, -1, spec.head_dim)
        result = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale)
        if length > 1:
            result = result.reshape(spec.heads, length, -1).transpose(0, 1)
        return result.reshape(length, -1)

    def _mask(self, row: Row) -> Tensor | None:
        if row.length == 1:
            return None
        later = self._empty[0].new_full((row.length, row.start + row.length), -torch.inf).triu_(row.start + 1)
        return later.repeat(self._spec.heads // self._spec.kv_heads, 1)

    @staticmethod
    def _fit(caches: list[Tensor], kept: int, needed: int) -> None:
        # A layer at a time, so that little is held twice.
        for layer, cache in enumerate(caches):
            if not 0 <= cache.shape[2] - needed < GROWTH:
                caches[layer] = _resized(cache, kept, needed)


def _resized(cache: Tensor, kept: int, needed: int) -> Tensor:
    resized = cache.new_empty(2, cache.shape[1], needed + -needed % GROWTH, cache.shape[3])
    resized[:, :, :kept] = cache[:, :, :kept]
    return resized
