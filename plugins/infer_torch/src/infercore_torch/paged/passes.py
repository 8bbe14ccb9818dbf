"""Queues forward passes on the device, and waits for none of them."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from infercore import Row
from infercore.contract import Array
from infercore.models import DecoderSpec
from infercore_torch.decoder import Decoder
from infercore_torch.kernels import Layout
from infercore_torch.paged.cache import PagedCache
from infercore_torch.paged.graphs import Step
from infercore_torch.paged.transfers import staged, upload

_LANES = 64  # a prompt's tile has about this many queries for each key head


class Passes:
    """A decoding step reads fixed buffers, so that a graph can replay it. Any other batch is launched as it comes."""

    def __init__(self, spec: DecoderSpec, decoder: Decoder, cache: PagedCache) -> None:
        self._decoder, self._cache, self._device = decoder, cache, cache.table.device
        self._tile_size = max(_LANES * spec.attention.kv_heads // spec.attention.heads, 1)
        most = len(cache.table) - 1
        self._places = cache.table.new_zeros(most, 3)
        self._tiles = upload(_tiles([1] * most, 1), self._device)
        is_first = decoder.weights.embedding is not None
        self._hidden = None if is_first else torch.zeros(most, spec.hidden_size, device=self._device)
        self._graphs: dict[int, Step] = {}

    def capture(self, sizes: Sequence[int], record: Callable[[Step], Step]) -> None:
        # The largest first, so that the others fit in its memory.
        self._graphs = {size: record(partial(self._decode, size)) for size in sorted(sizes, reverse=True)}

    def run(self, rows: Sequence[Row], tokens: Array | Tensor, hidden: Array | None, wanted: Array) -> Tensor:
        """Return what `Decoder.run` does, valid until the next pass. Decoding rows' `tokens` may be on the device."""
        places = self._cache.place(rows, 0 if isinstance(tokens, Tensor) else tokens)
        is_last = self._decoder.weights.head is not None
        if len(places) > len(rows) or (is_last and len(wanted) < len(rows)):
            return self._ragged(places, [row.length for row in rows], hidden, wanted)
        count = len(rows)
        size = min((size for size in self._graphs if size >= count), default=count)
        self._fill(self._places, places, size)
        if isinstance(tokens, Tensor):
            self._places[:count, 0].copy_(tokens)
        if self._hidden is not None and hidden is not None:
            self._fill(self._hidden, hidden, size)
        return (self._graphs[size]() if size in self._graphs else self._decode(size))[:count]

    def warm_up(self, length: int) -> None:
        """Run a prompt chunk of padding, so that its kernels are compiled before a request needs them."""
        hidden = None if self._hidden is None else np.zeros((length, self._hidden.shape[1]), np.float32)
        self._ragged(np.zeros((length, 3), np.int32), [length], hidden, np.zeros(1, np.int64))

    def _fill(self, buffer: Tensor, values: Array, size: int) -> None:
        padded = np.zeros((size, values.shape[1]), np.int32 if buffer.dtype == torch.int32 else np.float32)
        padded[: len(values)] = values
        buffer[:size].copy_(staged(padded, self._device), non_blocking=True)

    def _decode(self, size: int) -> Tensor:
        layout = Layout(self._places[:size], self._tiles[:size], 1, self._cache.table)
        return self._forward(layout, None if self._hidden is None else self._hidden[:size], None)

    def _ragged(self, places: Array, lengths: list[int], hidden: Array | None, wanted: Array) -> Tensor:
        put = partial(upload, device=self._device)
        layout = Layout(put(places), put(_tiles(lengths, self._tile_size)), self._tile_size, self._cache.table)
        residual = None if hidden is None else put(np.array(hidden, np.float32, order="C"))
        return self._forward(layout, residual, put(wanted) if len(wanted) else self._places[:0, 0])

    def _forward(self, layout: Layout, residual: Tensor | None, wanted: Tensor | None) -> Tensor:
        if residual is None:
            residual = self._decoder.embed(layout.places[:, 0], layout.places[:, 1])
        return self._decoder.run(residual, self._cache.attention(layout), wanted)


def _tiles(lengths: list[int], size: int) -> Array:
    tiles, first = [], 0
    for length in lengths:
        tiles += [(first + start, min(size, length - start)) for start in range(0, length, size)]
        first += length
    return np.array(tiles, np.int32)
