"""The KV cache: for each sequence and layer, keys and values that grow in steps."""

import mlx.core as mx

from infercore.models import AttentionSpec

GROWTH = 128
"""A cache grows by this many positions. Between those steps, MLX writes it in place."""


class KVCache:
    """Each array is `[1, kv_heads, capacity, head_dim]`. A row's start says how much of it is valid."""

    def __init__(self, spec: AttentionSpec, layers: int, dtype: mx.Dtype) -> None:
        self._empty, self._count = mx.zeros((1, spec.kv_heads, 0, spec.head_dim), dtype), 2 * layers
        self.arrays: dict[str, list[mx.array]] = {}

    def extend(self, sequence_id: str, layer: int, start: int, keys: mx.array, values: mx.array) -> list[mx.array]:
        """Write positions from `start` on, and return the keys and the values of all up to the last of those."""
        arrays = self.arrays.setdefault(sequence_id, [self._empty] * self._count)
        end, seen = start + keys.shape[2], []
        for index, new in enumerate((keys, values), 2 * layer):
            if arrays[index].shape[2] < end:
                arrays[index] = _resized(arrays[index], start, end)
            arrays[index][:, :, start:end] = new
            seen.append(arrays[index][:, :, :end])
        return seen

    def copy(self, source: str, target: str, length: int) -> None:
        self.arrays[target] = [_resized(array, length, length + 1) for array in self.arrays[source]]
        mx.async_eval(self.arrays[target])  # or it would keep the source's memory until it is used

    def move(self, source: str, target: str, length: int) -> None:
        if self.arrays[source][0].shape[2] - length > GROWTH:  # the scheduler counts the rest as free
            self.copy(source, target, length)
            self.drop(source)
        else:
            self.arrays[target] = self.arrays.pop(source)

    def drop(self, sequence_id: str) -> None:
        self.arrays.pop(sequence_id, None)


def _resized(array: mx.array, kept: int, needed: int) -> mx.array:
    return mx.pad(array[:, :, :kept], [(0, 0), (0, 0), (0, needed + -needed % GROWTH - kept), (0, 0)])
