"""The plain path's KV cache, a tensor for each sequence and layer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from infercore import Row
from infercore.models import AttentionSpec
from infercore_torch.kernels.reference import rotation
from infercore_torch.mixers import AttentionGroup, kv_parts
from infercore_torch.plain.attention import RowAttention

GROWTH = 64
"""A cache grows by this many positions. Copying it that often costs little beside reading it for every token."""

Attend: TypeAlias = Callable[[int, Tensor, Tensor | None], Tensor]


class _Span(NamedTuple):
    """`tensor` is `[kv_parts, kv_heads, capacity, head_dim]`, keys first, and begins at the position `first`."""

    first: int
    tensor: Tensor

    @property
    def stop(self) -> int:
        return self.first + self.tensor.shape[2]

    def between(self, start: int, end: int) -> Tensor:
        return self.tensor.narrow(2, start - self.first, end - start)


class ContiguousCache:
    """The KV cache of one group of layers, for sequences and snapshots alike.

    Between passes, a tensor has room for at most `GROWTH` positions beside those that it must keep.
    """

    def __init__(self, group: AttentionGroup, dtype: torch.dtype, device: torch.device) -> None:
        self.group, spec = group, group.spec
        self._empty = torch.empty(kv_parts(spec), spec.kv_heads, 0, spec.head_dim, dtype=dtype, device=device)
        self._spans: dict[str, dict[int, _Span]] = {}

    def attention(self, group: AttentionGroup, rows: Sequence[Row], positions: Tensor) -> Attend:
        """Make room for the rows, and return their `Caches.attend` for this cache's group, or one that reads it.

        Every view is made here, once. Between the matmuls, each call into torch finds the CPU's caches cold.
        """
        spec, rotary, count = group.spec, group.rotary, len(positions)
        flat = self._empty.new_empty(count, spec.qkv_size)
        heads = flat.view(count, -1, spec.head_dim)
        rotate = None if rotary is None else rotation(heads[:, : spec.heads + spec.kv_heads], rotary, positions)
        parts = heads.split([row.length for row in rows])
        own = [self._row(spec, row, part) for row, part in zip(rows, parts, strict=True)]

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None) -> Tensor:
            flat.copy_(qkv)
            if rotate is not None:
                rotate()
            group.scale_queries(flat, positions)
            results = [attend_row(layer, sinks) for attend_row in own]
            return (torch.cat(results) if len(own) > 1 else results[0]).to(qkv.dtype)

        return attend

    def trim(self, rows: Sequence[Row]) -> None:
        """Free what the rows have left behind a window."""
        for row in rows if self.group.kept else ():
            self._fit(self._spans[row.sequence_id], row.start + row.length, row.start + row.length)

    def copy(self, source: str, target: str, length: int) -> None:
        self.drop(target)
        self._spans[target] = {
            layer: self._resized(span, length, length) for layer, span in self._spans[source].items()
        }

    def move(self, source: str, target: str, length: int) -> None:
        self._fit(self._spans[source], length, length)
        self._spans[target] = self._spans.pop(source)

    def drop(self, name: str) -> None:
        self._spans.pop(name, None)

    def views(self, name: str, start: int, end: int) -> list[Tensor]:
        """Return each layer's keys and values at these positions, or with a window, at the last ones before `end`."""
        first = self._bounds(end, end)[0] if self.group.kept else start
        return [span.between(first, end) for span in self._spans[name].values()]

    def renew(self, name: str, start: int, length: int) -> None:
        """Make room, once, for all that a sequence keeps of `length` positions. It has the first `start` of them."""
        if start and not self.group.kept:
            self._fit(self._spans[name], start, length)
        else:
            self.drop(name)
            self._spans[name] = {layer: self._unset(*self._bounds(length, length)) for layer in self.group.layers}

    def _row(self, spec: AttentionSpec, row: Row, heads: Tensor) -> Callable[[int, Tensor | None], Tensor]:
        """Return one row's attention at any layer, of what its `heads` `[T, count, head_dim]` then hold."""
        length, end, source = row.length, row.start + row.length, spec.kv_source
        if (spans := self._spans.get(row.sequence_id)) is None:
            spans = self._spans[row.sequence_id] = dict.fromkeys(self.group.layers, _Span(0, self._empty))
        self._fit(spans, row.start, end)
        first = max(row.start + 1 - (spec.window or end), 0)
        fresh = {layer: span.between(row.start, end) for layer, span in spans.items()}
        seen = {layer: span.between(first, end).split(1) for layer, span in spans.items()}
        new = heads[:, spec.heads :].view(length, kv_parts(spec), spec.kv_heads, spec.head_dim).permute(1, 2, 0, 3)
        attention = RowAttention(spec, heads[:, : spec.heads], row.start - first)

        def attend(layer: int, sinks: Tensor | None) -> Tensor:
            if source is None:
                fresh[layer].copy_(new)
            parts = seen[layer if source is None else source]
            return attention(parts[0], parts[-1], sinks)

        return attend

    def _fit(self, spans: dict[int, _Span], cached: int, needed: int) -> None:
        first, stop = self._bounds(cached, needed)
        for layer, span in spans.items():  # a layer at a time, so that little is held twice
            if span.stop != stop or not span.first <= first <= span.first + GROWTH - (stop - needed):
                spans[layer] = self._resized(span, cached, needed)

    def _resized(self, span: _Span, cached: int, needed: int) -> _Span:
        first, stop = self._bounds(cached, needed)
        resized = self._unset(first, stop)
        if (start := max(first, span.first)) < cached:  # what the window has lost, a snapshot is about to bring
            resized.between(start, cached).copy_(span.between(start, cached))
        return resized

    def _unset(self, first: int, stop: int) -> _Span:
        parts, heads, _, head_dim = self._empty.shape
        return _Span(first, self._empty.new_empty(parts, heads, stop - first, head_dim))

    def _bounds(self, cached: int, needed: int) -> tuple[int, int]:
        return max(cached - (self.group.kept or cached), 0), needed + -needed % GROWTH
