"""The plain path's KV cache, a tensor for each sequence and layer, and attention over it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from infercore import Row
from infercore.models import AttentionSpec
from infercore_torch.decoder import Attend
from infercore_torch.kernels.twins import rotation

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
        """Make room for the rows, and return their attention.

        Every view is made here, once. Between the products, each call into torch finds the CPU's caches cold.
        """
        spec, count = self._spec, len(positions)
        flat = self._empty[0].new_empty(count, spec.query_size + 2 * spec.kv_size)
        heads = flat.view(count, -1, spec.head_dim)
        turned = heads[:, : spec.heads + spec.kv_heads]
        rotate = None if self._rotary is None else rotation(turned, self._rotary, positions)
        own = [self._row(row, part) for row, part in zip(rows, heads.split([row.length for row in rows]), strict=True)]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            flat.copy_(qkv)
            if rotate is not None:
                rotate()
            results = [attend_row(layer) for attend_row in own]
            return (torch.cat(results) if len(own) > 1 else results[0]).to(qkv.dtype)

        return attend

    def copy(self, source: str, target: str, length: int) -> None:
        self._caches[target] = [_resized(cache, length, length) for cache in self._caches[source]]

    def move(self, source: str, target: str, length: int) -> None:
        self._fit(self._caches[source], length, length)
        self._caches[target] = self._caches.pop(source)

    def drop(self, sequence_id: str) -> None:
        self._caches.pop(sequence_id, None)

    def _row(self, row: Row, heads: Tensor) -> Callable[[int], Tensor]:
        """Return one row's attention at any layer, of what its `heads` `[T, count, head_dim]` then hold."""
        spec, length, end = self._spec, row.length, row.start + row.length
        caches = self._caches.setdefault(row.sequence_id, list(self._empty))
        self._fit(caches, row.start, end)
        fresh = [cache.narrow(2, row.start, length) for cache in caches]
        seen = [cache.narrow(2, 0, end).chunk(2) for cache in caches]
        new = heads[:, spec.heads :].view(length, 2, spec.kv_heads, -1).permute(1, 2, 0, 3)
        # Query heads that share a key head count as further positions, so no key is repeated.
        queries, grouped = heads[:, : spec.heads].transpose(0, 1), (1, spec.kv_heads, -1, spec.head_dim)
        single, mask = queries.view(grouped) if length == 1 else None, self._mask(row)

        def attend(layer: int) -> Tensor:
            fresh[layer].copy_(new)
            keys, values = seen[layer]
            if single is not None:
                return scaled_dot_product_attention(single, keys, values, scale=spec.scale).reshape(1, -1)
            result = scaled_dot_product_attention(queries.reshape(grouped), keys, values, mask, scale=spec.scale)
            return result.reshape(spec.heads, length, -1).transpose(0, 1).reshape(length, -1)

        return attend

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
