"""Queues forward passes on the device, and waits for one only to read its tokens' layer inputs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from infercore.contract import Array
from infercore_torch.decoder import Decoder
from infercore_torch.kernels import CHUNK_SIZE, LONGEST_STEP, Kernels, Runs, Tiles
from infercore_torch.paged.cache import PagedCache, PagedCaches, Span
from infercore_torch.paged.graphs import Step
from infercore_torch.paged.pages import SCRATCH, ZEROS
from infercore_torch.paged.transfers import staged, upload

_Words = TypeVar("_Words", Array, Tensor)
_PADDING = ZEROS, SCRATCH
_WIDTHS = 3, 2, 4  # of a position's place, a tile and a run


class Passes:
    """A step whose rows are all short reads fixed buffers, so that a graph can replay it, with drafts or without.

    Any other batch is launched as it comes.
    """

    def __init__(
        self, decoder: Decoder, cache: PagedCache, kernels: Kernels, sizes: Sequence[int], *, has_step_tiles: bool
    ) -> None:
        """`sizes` are the counts of positions that are to have graphs, ascending.

        Unless it `has_step_tiles`, attention is one launch: in a prompt's tiles if there is one, and else by position.
        """
        self._decoder, self._cache, self._device, self._sizes = decoder, cache, cache.device, sizes
        self._caches = partial(PagedCaches, cache, kernels)
        layers = (layer for pool in cache.pools for layer in pool.layers.values())
        own = {group: kernels.tile_sizes(group.spec, pages) for group, pages in layers}
        self._has_step_tiles = has_step_tiles
        self._step_tile = min((step for step, _ in own.values() if has_step_tiles), default=1)
        self._prompt_tiles = {group: prompt for group, (_, prompt) in own.items()}
        most, is_first = max(sizes, default=0), decoder.ends.embedding is not None
        self._words = torch.zeros(_bounds(most)[-1], dtype=torch.int32, device=self._device)
        self._hidden = None if is_first else torch.zeros(most, decoder.spec.hidden_size, device=self._device)
        self._inputs = None if decoder.inputs is None else torch.zeros(most, decoder.inputs.width, device=self._device)
        self._graphs: dict[int, tuple[Step, Tensor, Tensor]] = {}  # with their words, and the token ids among those

    def capture(self, record: Callable[[Step], Step]) -> list[Tensor]:
        """Return the tensor in which each graph leaves its result."""
        results = []
        for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
            words = self._words[: _bounds(size)[-1]]
            words.copy_(torch.from_numpy(self._padded(size, np.zeros((0, 3), np.int32), [], [])))
            self._graphs[size] = record(partial(self._decode, size)), words, _parts(words, size)[0][:, 0]
            results.append(self._graphs[size][0]())
        return results

    def run(self, rows: Sequence[Span], tokens: Array | Tensor, hidden: Array | None, wanted: Array) -> Tensor:
        """Return what `Decoder.run` does, valid until the next pass. `tokens` that run ahead are on the device."""
        ahead, lengths = tokens if isinstance(tokens, Tensor) else None, [row.length for row in rows]
        inputs = self._read_inputs(tokens)
        places = self._cache.place(rows, 0 if isinstance(tokens, Tensor) else tokens)
        buffers = self._cache.place_states(rows, is_ahead=ahead is not None)
        count = len(places)
        size = next((size for size in self._sizes if size >= count), None)
        if size is None or max(lengths) > LONGEST_STEP:
            return self._ragged(places, lengths, buffers, hidden, inputs, wanted, ahead)
        replay, words, ids = self._graphs[size]
        words.copy_(staged(self._padded(size, places, lengths, buffers), self._device), non_blocking=True)
        if ahead is not None:
            ids[:count].copy_(ahead)
        if self._hidden is not None and hidden is not None:
            self._fill(self._hidden[:size], hidden)
        if self._inputs is not None and inputs is not None:
            self._fill(self._inputs[:size], inputs)
        if self._decoder.ends.head is None or len(wanted) == count:
            return replay()[:count]
        return replay().index_select(0, self._put(wanted))

    def warm_up(self, lengths: list[int]) -> None:
        """Run rows of padding, so that their kernels are compiled before a request needs them."""
        count = sum(lengths)
        hidden, inputs = (
            None if each is None else np.zeros((count, each.shape[1]), np.float32)
            for each in (self._hidden, self._inputs)
        )
        wanted = np.cumsum(lengths) - 1
        self._ragged(np.zeros((count, 3), np.int32), lengths, [_PADDING] * len(lengths), hidden, inputs, wanted, None)

    def _read_inputs(self, tokens: Array | Tensor) -> Array | None:
        """Only the host can read layer inputs, so a pass that runs ahead waits here for its tokens."""
        if self._decoder.inputs is None:
            return None
        return self._decoder.inputs.of(tokens.cpu().numpy() if isinstance(tokens, Tensor) else tokens)

    def _fill(self, buffer: Tensor, rows: Array) -> None:
        padded = np.zeros(buffer.shape, np.float32)
        padded[: len(rows)] = rows
        buffer.copy_(staged(padded, self._device), non_blocking=True)

    def _padded(self, size: int, places: Array, lengths: list[int], buffers: list[tuple[int, int]]) -> Array:
        """Return a graph's input. Each position of padding is a row, and the tiles and runs left over are empty."""
        words, padding = np.zeros(_bounds(size)[-1], np.int32), size - len(places)
        own_places, tiles, runs = _parts(words, size)
        own_places[: len(places)] = places
        spans = _spans(lengths + [1] * padding)
        own_tiles = spans if len(spans) == size else _tiles(spans, self._step_tile)
        tiles[: len(own_tiles)] = own_tiles
        if self._cache.states:
            runs[: len(spans), :2], runs[:, 2:] = spans, buffers + [_PADDING] * (size - len(buffers))
        return words

    def _decode(self, size: int) -> Tensor:
        places, tiles, runs = _parts(self._words, size)
        own_tiles = dict.fromkeys(self._prompt_tiles, (Tiles(tiles, self._step_tile),))
        hidden, inputs = (None if each is None else each[:size] for each in (self._hidden, self._inputs))
        return self._forward(self._caches(places, own_tiles, Runs(runs, runs[:0], tiles[:0])), hidden, inputs, None)

    def _ragged(
        self,
        places: Array,
        lengths: list[int],
        buffers: list[tuple[int, int]],
        hidden: Array | None,
        inputs: Array | None,
        wanted: Array,
        ahead: Tensor | None,
    ) -> Tensor:
        spans, own_places = _spans(lengths), self._put(places)
        if ahead is not None:
            own_places[:, 0].copy_(ahead)
        is_short = (spans[:, 1] <= LONGEST_STEP) & (self._has_step_tiles or max(lengths) <= LONGEST_STEP)
        steps = self._tiled(spans[is_short], self._step_tile)
        prompts = {size: self._tiled(spans[~is_short], size) for size in set(self._prompt_tiles.values())}
        tiles = {group: steps + prompts[size] for group, size in self._prompt_tiles.items()}
        runs = runs_of(lengths, buffers, self._device) if self._cache.states else None
        residual = None if hidden is None else self._put(np.array(hidden, np.float32, order="C"))
        own_inputs = None if inputs is None else self._put(inputs)
        return self._forward(self._caches(own_places, tiles, runs), residual, own_inputs, self._put(wanted))

    def _tiled(self, spans: Array, size: int) -> tuple[Tiles, ...]:
        return (Tiles(self._put(_tiles(spans, size)), size),) if len(spans) else ()

    def _forward(
        self, caches: PagedCaches, residual: Tensor | None, inputs: Tensor | None, wanted: Tensor | None
    ) -> Tensor:
        if residual is None:
            residual = self._decoder.embed(caches.places[:, 0], caches.places[:, 1])
        return self._decoder.run(residual, caches, wanted, inputs)

    def _put(self, array: Array) -> Tensor:
        return upload(array, self._device)


def runs_of(lengths: list[int], buffers: list[tuple[int, int]], device: torch.device) -> Runs:
    """Lay out rows of these `lengths`, each with its source and target buffer."""
    runs = np.concatenate([_spans(lengths), buffers], 1, dtype=np.int32)
    steps, prompts = runs[runs[:, 1] <= LONGEST_STEP], runs[runs[:, 1] > LONGEST_STEP]
    chunks = [(index, offset) for index, length in enumerate(prompts[:, 1]) for offset in range(0, length, CHUNK_SIZE)]
    return Runs(*(upload(part, device) for part in (steps, prompts, np.array(chunks, np.int32).reshape(-1, 2))))


def _spans(lengths: list[int]) -> Array:
    """Return the first index and the length of each row."""
    spans = np.empty((len(lengths), 2), np.int32)
    spans[:, 1] = lengths
    spans[:, 0] = spans[:, 1].cumsum() - spans[:, 1]
    return spans


def _tiles(spans: Array, size: int) -> Array:
    """The last come first. They see the most keys, so the device should not be left with only them."""
    tiles = [(first + at, min(size, length - at)) for first, length in spans.tolist() for at in range(0, length, size)]
    return np.array(tiles[::-1], np.int32)


def _bounds(size: int) -> list[int]:
    """Where each part of a graph's input begins. They are aligned, or Triton would compile a kernel twice."""
    return list(accumulate((width * (size + -size % 4) for width in _WIDTHS), initial=0))


def _parts(words: _Words, size: int) -> list[_Words]:
    return [
        words[at : at + size * width].reshape(size, width) for at, width in zip(_bounds(size), _WIDTHS, strict=False)
    ]
