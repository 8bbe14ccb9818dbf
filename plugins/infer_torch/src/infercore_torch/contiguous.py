"""The plain path's KV cache, a tensor for each sequence and layer, and attention over it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from infercore import Row
from infercore_torch.attentions import Attention
from infercore_torch.decoder import Attend
from infercore_torch.kernels.reference import rotation

GROWTH = 64
"""A cache grows by this many positions. Copying it that often costs little beside reading it for every token."""


class ContiguousCache:
    """Each tensor is `[2, kv_heads, capacity, head_dim]`, keys first."""

    def __init__(self, attentions: Sequence[Attention], dtype: torch.dtype, device: torch.device) -> None:
        self._attentions, layers = attentions, len(attentions)
        self._spec = spec = attentions[0].spec  # for the sizes, which all layers share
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
        rotations = {
            each: rotation(turned, each.rotary, positions) for each in set(self._attentions) if each.rotary is not None
        }
        own = [self._row(row, part) for row, part in zip(rows, heads.split([row.length for row in rows]), strict=True)]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            flat.copy_(qkv)
            if rotate := rotations.get(self._attentions[layer]):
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
        windows = [each.spec.window or end for each in self._attentions]
        firsts = [max(row.start + 1 - window, 0) for window in windows]
        seen = [cache.narrow(2, first, end - first).chunk(2) for cache, first in zip(caches, firsts, strict=True)]
        new = heads[:, spec.heads :].view(length, 2, spec.kv_heads, -1).permute(1, 2, 0, 3)
        # Query heads that share a key head count as further positions, so no key is repeated.
        queries, grouped = heads[:, : spec.heads].transpose(0, 1), (1, spec.kv_heads, -1, spec.head_dim)
        single = queries.view(grouped) if length == 1 else None
        masks = {window: self._mask(row, window) for window in set(windows) if length > 1}

        def attend(layer: int) -> Tensor:
            fresh[layer].copy_(new)
            keys, values = seen[layer]
            if single is not None:
                return scaled_dot_product_attention(single, keys, values, scale=spec.scale).reshape(1, -1)
            mask = masks[windows[layer]]
            result = scaled_dot_product_attention(queries.reshape(grouped), keys, values, mask, scale=spec.scale)
            return result.reshape(spec.heads, length, -1).transpose(0, 1).reshape(length, -1)

        return attend

    def _mask(self, row: Row, window: int) -> Tensor:
        before = min(row.start, window - 1)  # cached positions that the row's first can see
        hidden = self._empty[0].new_full((row.length, before + row.length), -torch.inf)
        return (hidden.triu(before + 1) + hidden.tril(before - window)).repeat(
            self._spec.heads // self._spec.kv_heads, 1
        )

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
