"""The KV cache: a slot for each sequence, in buffers that ONNX Runtime writes in place."""

import math
import mmap
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from infercore import EngineError
from infercore.contract import Array

_FIRST_CAPACITY = 512


class _Buffer:
    """`[2, slots, heads, capacity, head_dim]` of keys and values, or `[1, ...]`. Only written pages take memory."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        size = 4 * math.prod(shape)
        if sys.platform == "win32":
            self._map = mmap.mmap(-1, size)
        else:
            self._map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if sys.platform == "linux":  # a huge page would make the unwritten tail of each head resident
            self._advise(mmap.MADV_NOHUGEPAGE, 0, size)
        self.array = np.frombuffer(self._map, np.float32).reshape(shape)

    def trim(self, slot: int, kept: int, written: int) -> None:
        """Give the system back the pages of a slot that lie wholly past position `kept`."""
        if sys.platform == "win32" or written <= kept:
            return
        halves, slots, heads, position = self.array.strides[:4]
        for half in range(len(self.array)):
            base = half * halves + slot * slots
            runs = [(base, slots)] if kept == 0 else [(at, heads) for at in range(base, base + slots, heads)]
            for start, size in runs:
                first = -(-(start + kept * position) // mmap.PAGESIZE) * mmap.PAGESIZE
                end = (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
                if first < end:
                    self._advise(mmap.MADV_DONTNEED, first, end - first)

    def _advise(self, advice: int, start: int, size: int) -> None:
        if sys.platform != "win32":
            with suppress(OSError):  # only advice: some kernels do not take it
                self._map.madvise(advice, start, size)


class KVCache:
    """Every slot has the same capacity, because one attention call covers a run of slots.

    The slots and their capacity both grow on demand, and the memory in use follows the tokens that are cached.
    Idle slots within a run slow the call. So beyond `max_slots`, the sequence that has waited longest is parked: it
    is copied out of its slot, until it is next used.

    Attributes:
        generation: Rises whenever the buffers move.
    """

    def __init__(self, shapes: Sequence[tuple[int, int, int]], max_context: int, max_slots: int) -> None:
        """Each of `shapes` is a buffer's halves, KV heads and head size. With one half, the keys are the values too."""
        self.capacity = min(_FIRST_CAPACITY, max_context)
        self.generation = 0
        self._shapes = shapes
        self._max_context, self._max_slots = max_context, max_slots
        self._slots: dict[str, int] = {}  # the least recently used first
        self._parked: dict[str, list[Array]] = {}  # for each buffer, [halves, kv_heads, length, head_dim]
        self._written: list[int | None] = [None]  # for each slot; None while it is free
        self._buffers = self._allocate(1, self.capacity)

    def __len__(self) -> int:
        return len(self._slots) + len(self._parked)

    def reserve_all(self, lengths: Mapping[str, int]) -> tuple[int, ...]:
        """`reserve` for the sequences of one call, none of which is parked for another."""
        self._max_slots = max(self._max_slots, len(lengths))
        return tuple(self.reserve(sequence_id, length) for sequence_id, length in lengths.items())

    def reserve(self, sequence_id: str, length: int) -> int:
        """Return the sequence's slot, with room for `length` positions."""
        slot = self._slots.get(sequence_id)
        if slot is None:
            if len(self._slots) >= self._max_slots:
                self._park(next(iter(self._slots)))
            slot = self._written.index(None) if None in self._written else len(self._written)
        if slot == len(self._written) or length > self.capacity:
            capacity = self.capacity
            while capacity < length:
                capacity *= 2
            self._grow(len(self._written) * (1 + (slot == len(self._written))), min(capacity, self._max_context))
        if parked := self._parked.pop(sequence_id, None):
            self._fill(slot, parked, length)
        self._slots.pop(sequence_id, None)
        self._slots[sequence_id] = slot
        self._written[slot] = max(self._written[slot] or 0, length)
        return slot

    def copy(self, source: str, target: str, length: int) -> None:
        slot = self.reserve(target, length)
        layers = self._parked.get(source) or [buffer.array[:, self._slots[source]] for buffer in self._buffers]
        self._fill(slot, layers, length)

    def move(self, source: str, target: str, length: int) -> None:
        if source in self._parked:
            self.copy(source, target, length)
            self.drop(source)
        else:
            slot = self._slots[target] = self._slots.pop(source)
            self._trim(slot, length)

    def drop(self, sequence_id: str) -> None:
        self._parked.pop(sequence_id, None)
        if (slot := self._slots.pop(sequence_id, None)) is not None:
            self._trim(slot, 0)
            self._written[slot] = None

    def views(self, slots: range) -> list[Array]:
        """Each buffer's keys and then its values, contiguous `[len(slots), kv_heads, capacity, head_dim]`."""
        return [buffer.array[half, slots.start : slots.stop] for buffer in self._buffers for half in (0, -1)]

    @contextmanager
    def protecting(self, slots: set[int]) -> Iterator[None]:
        """Put back the first position of these slots afterwards.

        An attention call writes one position of every slot in its run. Slots that are not in the step
        are told that they are empty, which costs almost nothing, and spares moving the others together.
        """
        held = [slot for slot in slots if self._written[slot]]
        saved = [(buffer.array, buffer.array[:, held, :, 0]) for buffer in self._buffers] if held else []
        try:
            yield
        finally:
            for array, first in saved:
                array[:, held, :, 0] = first

    def _park(self, sequence_id: str) -> None:
        slot = self._slots[sequence_id]
        layers = [buffer.array[:, slot, :, : self._written[slot]].copy() for buffer in self._buffers]
        self.drop(sequence_id)
        self._parked[sequence_id] = layers

    def _fill(self, slot: int, layers: Sequence[Array], length: int) -> None:
        for buffer, layer in zip(self._buffers, layers, strict=True):
            for half, given in zip(buffer.array, layer[:, :, :length], strict=True):
                half[slot, :, : given.shape[1]] = given

    def _allocate(self, slots: int, capacity: int) -> list[_Buffer]:
        try:
            return [_Buffer((halves, slots, heads, capacity, size)) for halves, heads, size in self._shapes]
        except OSError as error:
            raise EngineError(
                f"There is no room for {slots} caches of {capacity} tokens. Lower --max-sequences or --max-context."
            ) from error

    def _grow(self, slots: int, capacity: int) -> None:
        # All are mapped before any is replaced, so a failure changes nothing.
        grown = self._allocate(slots, capacity)
        for layer, buffer in enumerate(grown):
            old = self._buffers[layer]
            for slot, length in enumerate(self._written):
                if length:
                    buffer.array[:, slot, :, :length] = old.array[:, slot, :, :length]
                    old.trim(slot, 0, length)  # a binding may keep the old buffer alive until the next step
            self._buffers[layer] = buffer
        self._written += [None] * (slots - len(self._written))
        self.capacity = capacity
        self.generation += 1

    def _trim(self, slot: int, length: int) -> None:
        for buffer in self._buffers:
            buffer.trim(slot, length, self._written[slot] or 0)
        self._written[slot] = length
