"""Queues forward passes on the device, and waits for none of them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infercore import Row
from infercore.contract import Array
from infercore_torch.decoder import Decoder
from infercore_torch.kernels import CHUNK_SIZE, Kernels, Runs
from infercore_torch.paged.cache import PagedCache, PagedCaches
from infercore_torch.paged.graphs import Step
from infercore_torch.paged.pages import SCRATCH, ZEROS
from infercore_torch.paged.transfers import staged, upload

_LANES = 64  # a prompt's tile has about this many queries for each key head
_PADDING = ZEROS, SCRATCH


class Passes:
    """A decoding step reads fixed buffers, so that a graph can replay it. Any other batch is launched as it comes."""

    def __init__(self, decoder: Decoder, cache: PagedCache, kernels: Kernels) -> None:
        self._decoder, self._cache, self._device = decoder, cache, cache.device
        self._caches = partial(PagedCaches, cache, kernels)
        specs = [group.spec for pool in cache.pools for group, _ in pool.layers.values()]
        self._tile_size = max(min((_LANES * spec.kv_heads // spec.heads for spec in specs), default=_LANES), 1)
        most = cache.slot_count
        self._places = torch.zeros(most, 3, dtype=torch.int32, device=self._device)
        self._tiles = upload(_tiles([1] * most, 1), self._device)
        self._runs = runs_of([1] * most, [_PADDING] * most, self._device) if cache.states else None
        is_first = decoder.ends.embedding is not None
        self._hidden = None if is_first else torch.zeros(most, decoder.spec.hidden_size, device=self._device)
        self._graphs: dict[int, Step] = {}

    def capture(self, sizes: Sequence[int], record: Callable[[Step], Step]) -> None:
        # The largest first, so that the others fit in its memory.
        self._graphs = {size: record(partial(self._decode, size)) for size in sorted(sizes, reverse=True)}

    def run(self, rows: Sequence[Row], tokens: Array | Tensor, hidden: Array | None, wanted: Array) -> Tensor:
        """Return what `Decoder.run` does, valid until the next pass. `tokens` that run ahead are on the device."""
        is_ahead = isinstance(tokens, Tensor)
        places = self._cache.place(rows, 0 if isinstance(tokens, Tensor) else tokens)
        buffers = self._cache.place_states(rows, is_ahead=is_ahead)
        is_last = self._decoder.ends.head is not None
        if len(places) > len(rows) or (is_last and len(wanted) < len(rows)):
            return self._ragged(places, [row.length for row in rows], buffers, hidden, wanted)
        count = len(rows)
        size = min((size for size in self._graphs if size >= count), default=count)
        self._fill(self._places, places, size)
        if isinstance(tokens, Tensor):
            self._places[:count, 0].copy_(tokens)
        if self._runs is not None and buffers is not None:
            self._fill(self._runs.steps, _runs([1] * size, buffers + [_PADDING] * (size - count)), size)
        if self._hidden is not None and hidden is not None:
            self._fill(self._hidden, hidden, size)
        return (self._graphs[size]() if size in self._graphs else self._decode(size))[:count]

    def warm_up(self, length: int) -> None:
        """Run a prompt chunk of padding, so that its kernels are compiled before a request needs them."""
        hidden = None if self._hidden is None else np.zeros((length, self._hidden.shape[1]), np.float32)
        buffers = None if self._runs is None else [_PADDING]
        self._ragged(np.zeros((length, 3), np.int32), [length], buffers, hidden, np.zeros(1, np.int64))

    def _fill(self, buffer: Tensor, values: Array, size: int) -> None:
        padded = np.zeros((size, values.shape[1]), np.int32 if buffer.dtype == torch.int32 else np.float32)
        padded[: len(values)] = values
        buffer[:size].copy_(staged(padded, self._device), non_blocking=True)

    def _decode(self, size: int) -> Tensor:
        runs = self._runs and Runs(self._runs.steps[:size], self._runs.prompts, self._runs.chunks)
        caches = self._caches(self._places[:size], self._tiles[:size], 1, runs)
        return self._forward(caches, None if self._hidden is None else self._hidden[:size], None)

    def _ragged(
        self,
        places: Array,
        lengths: list[int],
        buffers: list[tuple[int, int]] | None,
        hidden: Array | None,
        wanted: Array,
    ) -> Tensor:
        put = partial(upload, device=self._device)
        runs = None if buffers is None else runs_of(lengths, buffers, self._device)
        caches = self._caches(put(places), put(_tiles(lengths, self._tile_size)), self._tile_size, runs)
        residual = None if hidden is None else put(np.array(hidden, np.float32, order="C"))
        return self._forward(caches, residual, put(wanted) if len(wanted) else self._places[:0, 0])

    def _forward(self, caches: PagedCaches, residual: Tensor | None, wanted: Tensor | None) -> Tensor:
        if residual is None:
            residual = self._decoder.embed(caches.places[:, 0], caches.places[:, 1])
        return self._decoder.run(residual, caches, wanted)


def runs_of(lengths: list[int], buffers: list[tuple[int, int]], device: torch.device) -> Runs:
    """Lay out rows of these `lengths`, each with its source and target buffer."""
    runs = _runs(lengths, buffers)
    steps, prompts = runs[runs[:, 1] == 1], runs[runs[:, 1] > 1]
    chunks = [(index, offset) for index, length in enumerate(prompts[:, 1]) for offset in range(0, length, CHUNK_SIZE)]
    parts = steps, prompts, np.array(chunks, np.int32).reshape(-1, 2)
    return Runs(*(upload(part, device) if len(part) else torch.from_numpy(part).to(device) for part in parts))


def _runs(lengths: list[int], buffers: list[tuple[int, int]]) -> Array:
    runs = np.empty((len(lengths), 4), np.int32)
    runs[:, 0], runs[:, 1], runs[:, 2:] = np.cumsum(lengths) - lengths, lengths, buffers
    return runs


def _tiles(lengths: list[int], size: int) -> Array:
    tiles, first = [], 0
    for length in lengths:
        tiles += [(first + start, min(size, length - start)) for start in range(0, length, size)]
        first += length
    return np.array(tiles, np.int32)
