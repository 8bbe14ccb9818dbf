"""The tuned path's caches: pages for full attention, pages for sliding windows, and buffers of recurrent state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from infercore import EngineError, Row
from infercore.contract import Array, CachePart
from infercore_torch.delta_rule import DeltaRule, State
from infercore_torch.kernels import Kernels, Layout, Runs, Tiles
from infercore_torch.mixers import AttentionGroup, Mixers
from infercore_torch.paged.pages import ZEROS, Owner, StateBuffers
from infercore_torch.paged.pools import PagePool
from infercore_torch.weights import HeadNorms


class Ahead(NamedTuple):
    """A row that was not asked for."""

    sequence_id: str
    start: int
    length: int = 1


Span: TypeAlias = Row | Ahead


@dataclass(frozen=True, kw_only=True)
class CacheSizes:
    """Each counts what no sequence may hold too."""

    table_shape: tuple[int, int]
    pages: int
    window_pages: int
    buffers: int


class PagedCache:
    """Rows are given their `place`, and once their pass is queued they are either committed or retracted.

    A kind of cache that the shard's layers lack takes nothing. A sequence has the same slot in each table.
    """

    def __init__(self, mixers: Mixers, sizes: CacheSizes, dtype: torch.dtype, device: torch.device) -> None:
        self.device, self.slot_count = device, sizes.table_shape[0] - 1
        self.pools = [
            PagePool(groups, count, sizes.table_shape, dtype, device)
            for is_window, count in enumerate((sizes.pages, sizes.window_pages))
            if (groups := [group for group in mixers.attention if bool(group.kept) == is_window])
        ]
        for pool in self.pools:
            pool.share_with(mixers.readers)
        self.pool_of = {layer: pool for pool in self.pools for layer in pool.layers}
        self.states = {layer: State.empty(spec, sizes.buffers, device) for layer, spec in mixers.recurrent.items()}
        for history, matrices in self.states.values():
            history[ZEROS], matrices[ZEROS] = 0, 0
        self.buffers = StateBuffers(sizes.buffers) if self.states else None
        self._windows = [pool.pages for pool in self.pools if pool.pages.window]
        self._slots: dict[str, int] = {}
        self._free_slots = list(range(self.slot_count, 0, -1))

    def place(self, rows: Sequence[Span], tokens: Array | int) -> Array:
        """Make room in the KV cache for the rows, and return their `Layout.places`."""
        slots = [self._slots.get(row.sequence_id) or self._open(row.sequence_id) for row in rows]
        for pool in self.pools:
            for slot, row in zip(slots, rows, strict=True):
                pool.pages.reserve(slot, row.start, row.start + row.length)
            pool.apply_changes()
        places, lengths = np.empty((len(rows), 3), np.int32), [row.length for row in rows]
        places[:, 1], places[:, 2] = [row.start for row in rows], slots
        if (count := sum(lengths)) > len(rows):
            places[:, 1] -= np.cumsum(lengths) - lengths
            places = places.repeat(lengths, 0)
            places[:, 1] += np.arange(count)
        places[:, 0] = tokens
        return places

    def place_states(self, rows: Sequence[Span], *, is_ahead: bool) -> list[tuple[int, int]]:
        """Return the source and the target buffer of each row that has its `place`, if there is recurrent state."""
        if self.buffers is None:
            return []
        return [self.buffers.reserve(self._slots[row.sequence_id], row.start, is_ahead=is_ahead) for row in rows]

    def commit(self, rows: Sequence[Row]) -> None:
        """Free what the rows have left behind. Whatever reuses that is queued after their pass."""
        for row in rows if self._windows or self.buffers else ():
            slot = self._slots[row.sequence_id]
            for pages in self._windows:
                pages.trim(slot, row.start + row.length)
            if self.buffers is not None:
                self.buffers.commit(slot)

    def retract(self, row: Span) -> None:
        """Give back what a row that ran ahead has taken."""
        slot = self._slots[row.sequence_id]
        for pool in self.pools:
            pool.pages.truncate(slot, row.start)
        if self.buffers is not None:
            self.buffers.retract(slot)

    def share(self, source: str, target: str, length: int) -> None:
        slots = self._slots[source], self._open(target)
        for pool in self.pools:
            pool.pages.share(*slots, length)
        if self.buffers is not None:
            self.buffers.share(*slots)

    def move(self, source: str, target: str, length: int) -> None:
        self._slots[target] = slot = self._slots.pop(source)
        for pool in self.pools:
            pool.pages.truncate(slot, length)

    def save(self, sequence_id: str, name: str, length: int) -> None:
        self._share_state(self._slots[sequence_id], name, length)

    def load(self, name: str, sequence_id: str, length: int) -> None:
        self._share_state(name, self._slots[sequence_id], length)

    def views(self, name: str, part: CachePart) -> list[Tensor]:
        owner = self._slots.get(name, name)
        views = [view for pool in self._pools_of(part) for view in pool.views(owner, part.start, part.end)]
        if part.is_state and self.buffers is not None:
            views += [tensor[self.buffers.held_by(owner)] for state in self.states.values() for tensor in state]
        return views

    def renew(self, sequence_id: str, part: CachePart) -> None:
        slot = self._slots.get(sequence_id) or self._open(sequence_id)
        for pool in self._pools_of(part):
            pool.pages.renew(slot, part.start, part.end)
            pool.apply_changes()
        if part.is_state and self.buffers is not None:
            self.buffers.reserve(slot, 0, is_ahead=False)
            self.buffers.commit(slot)

    def drop(self, sequence_id: str) -> None:
        if (slot := self._slots.pop(sequence_id, None)) is not None:
            self.free(slot)
            self._free_slots.append(slot)

    def free(self, owner: Owner) -> None:
        for pool in self.pools:
            pool.pages.drop(owner)
        if self.buffers is not None:
            self.buffers.drop(owner)

    def _pools_of(self, part: CachePart) -> list[PagePool]:
        return [pool for pool in self.pools if bool(pool.pages.window) == part.is_state]

    def _share_state(self, source: Owner, target: Owner, length: int) -> None:
        for pages in self._windows:
            pages.share(source, target, length)
        if self.buffers is not None:
            self.buffers.share(source, target)

    def _open(self, sequence_id: str) -> int:
        if not self._free_slots:
            raise EngineError(f"The cache is full, with {len(self._slots)} sequences. Release one first.")
        self._slots[sequence_id] = self._free_slots.pop()
        return self._slots[sequence_id]


@dataclass(frozen=True)
class PagedCaches:
    """One pass's `Caches`. `places` and each group's `tiles` are those of a `Layout`."""

    cache: PagedCache
    kernels: Kernels
    places: Tensor
    tiles: Mapping[AttentionGroup, tuple[Tiles, ...]]
    runs: Runs | None

    def attend(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        pool = self.cache.pool_of[layer]
        group, pages = pool.layers[layer]
        layout = Layout(self.places, self.tiles[group], pool.table)
        self.kernels.rotate_and_store(qkv, pages, layout, group.rotary, norms, group.spec)
        if group.query_scales is not None:
            group.scale_queries(qkv, self.places[:, 1])
        return self.kernels.attend(qkv, pages, layout, group.spec, sinks)

    def recur(self, layer: int, qkv: Tensor, rates: Tensor, rule: DeltaRule) -> Tensor:
        assert self.runs is not None
        history, matrices = self.cache.states[layer]
        convolved = self.kernels.convolve(qkv, history, self.runs, rule)
        return self.kernels.delta_rule(convolved, rates, matrices, self.runs, rule)
