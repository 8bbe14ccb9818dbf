"""The caches: keys and values for attention, recurrent state for Gated DeltaNet, and whose they are.

Each can go back by one position without a snapshot, which undoes a run-ahead.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy

import mlx.core as mx

from infercore.models import GatedDeltaNetSpec

BLOCK_SIZE = 128
"""Keys and values are allocated for this many positions at a time. Within a block, MLX writes them in place."""


class LayerCache(ABC):
    """What one layer keeps of one sequence. `arrays` is all that takes memory."""

    arrays: list[mx.array]
    is_in_snapshots: bool

    @abstractmethod
    def cut(self, length: int) -> None:
        """End after `length` positions. If it cannot go back so far, it is of no use until it starts again."""

    def end_step(self, length: int) -> None:  # noqa: B027
        """Free what only the layers of this step had to read."""

    def fork(self, length: int) -> "LayerCache":
        forked = copy(self)
        forked.arrays = [array[...] for array in self.arrays]  # new handles, so a write to one cache spares the other
        forked.cut(length)
        return forked


class KVCache(LayerCache):
    """Arrays `[1, heads, positions, size]`, in whole blocks. It frees those behind a `window`."""

    def __init__(self, shapes: Sequence[tuple[int, int]], window: int | None, dtype: mx.Dtype) -> None:
        """`shapes` has the heads and the size of the keys and of the values, or of the latent keys alone."""
        self.arrays = [mx.zeros((1, heads, 0, size), dtype) for heads, size in shapes]
        self.is_in_snapshots = window is not None
        self._window = window
        self._first = 0

    def write(self, start: int, new: Sequence[mx.array]) -> None:
        """Write each array's positions from `start` on."""
        end = start + new[0].shape[2]
        self._hold(min(self._first, start), start, end)
        for array, own in zip(self.arrays, new, strict=True):
            array[:, :, start - self._first : end - self._first] = own

    def read(self, first: int, end: int) -> list[mx.array]:
        return [array[:, :, first - self._first : end - self._first] for array in self.arrays]

    def end_step(self, length: int) -> None:
        if self._window is not None:
            self.cut(length)

    def cut(self, length: int) -> None:
        # One more than the window: a sequence of just that length can be cut anywhere, even after a run-ahead.
        behind = 0 if self._window is None else length - self._window - 1
        self._hold(max(min(self._first, length), behind) // BLOCK_SIZE * BLOCK_SIZE, length, length)

    def _hold(self, first: int, kept: int, end: int) -> None:
        """Have the blocks from position `first` to `end` and no others, with what was written before `kept`."""
        size = end + -end % BLOCK_SIZE - first
        if (first, size) != (self._first, self.arrays[0].shape[2]):
            parts = [array[:, :, max(first - self._first, 0) : max(kept - self._first, 0)] for array in self.arrays]
            # Padding always copies, where a slice alone would keep the whole buffer.
            self.arrays = [mx.pad(part, [(0, 0), (0, 0), (0, size - part.shape[2]), (0, 0)]) for part in parts]
            self._first = first


class RecurrentState(LayerCache):
    """Gated DeltaNet's float32 state: the convolution's earlier inputs, and a matrix for each head.

    A decoding step's update of the matrices is kept as its small factors until the next row or `cut` confirms it.
    So a run-ahead needs no second state to go back to.
    """

    is_in_snapshots = True

    def __init__(self, spec: GatedDeltaNetSpec) -> None:
        self._shapes = (spec.conv_size - 1, spec.qkv_size), (spec.value_heads, spec.key_dim, spec.value_dim)
        self._length = 0
        self.cut(0)

    @staticmethod
    def pending_bytes(spec: GatedDeltaNetSpec) -> int:
        """What an unconfirmed step holds, beyond the state itself."""
        return 4 * (spec.qkv_size + spec.value_heads * (1 + spec.key_dim + spec.value_dim))

    def at(self, start: int) -> tuple[mx.array, mx.array]:
        """Return the inputs `[conv_size - 1, qkv_size]` and the matrices that a row from `start` on begins with."""
        self.cut(start)
        inputs, matrices = self.arrays
        return inputs, matrices

    def store(self, length: int, inputs: mx.array, matrices: mx.array, *pending: mx.array) -> None:
        """With a `pending` decay, key and correction, the last of `inputs` is pending too, as one more row."""
        self._length, self.arrays = length, [inputs, matrices, *pending]

    def cut(self, length: int) -> None:
        if length == 0:
            self.store(0, *map(mx.zeros, self._shapes))
            return
        inputs, matrices, *pending = self.arrays
        if pending and length == self._length:
            decay, key, correction = pending
            self.store(length, inputs[1:], decay * matrices + key.swapaxes(1, 2) * correction)
        elif pending:
            self.store(self._length - 1, inputs[:-1], matrices)


class Caches:
    """The caches of each sequence, one for each layer that has its own, and the snapshots."""

    def __init__(self, new: Callable[[], list[LayerCache]]) -> None:
        self._new = new
        self._sequences: dict[str, list[LayerCache]] = {}
        self._snapshots: dict[str, dict[int, LayerCache]] = {}  # by layer

    def of(self, sequence_id: str) -> list[LayerCache]:
        if sequence_id not in self._sequences:
            self._sequences[sequence_id] = self._new()
        return self._sequences[sequence_id]

    def cut(self, sequence_id: str, length: int) -> None:
        for cache in (caches := self._sequences[sequence_id]):
            cache.cut(length)
        _evaluate(caches)

    def copy(self, source: str, target: str, length: int) -> None:
        self._sequences[target] = [cache.fork(length) for cache in self._sequences[source]]
        _evaluate(self._sequences[target])

    def move(self, source: str, target: str, length: int) -> None:
        self._sequences[target] = self._sequences.pop(source)
        self.cut(target, length)

    def drop(self, sequence_id: str) -> None:
        self._sequences.pop(sequence_id, None)

    def save_snapshot(self, sequence_id: str, name: str, length: int) -> None:
        layers = enumerate(self._sequences[sequence_id])
        self._snapshots[name] = {index: cache.fork(length) for index, cache in layers if cache.is_in_snapshots}
        _evaluate(list(self._snapshots[name].values()))

    def load_snapshot(self, name: str, sequence_id: str, length: int) -> None:
        for index, cache in self._snapshots[name].items():
            self._sequences[sequence_id][index] = cache.fork(length)

    def drop_snapshot(self, name: str) -> None:
        self._snapshots.pop(name, None)


def _evaluate(caches: Sequence[LayerCache]) -> None:
    """An array that is still lazy keeps all that it is made from."""
    mx.async_eval([cache.arrays for cache in caches])
