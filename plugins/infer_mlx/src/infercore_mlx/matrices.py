"""Matrices on the device, as floats or in MLX's quantised formats."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import mlx.core as mx


@dataclass(frozen=True)
class Floats:
    """`[out, in]`."""

    weight: mx.array

    def times(self, x: mx.array) -> mx.array:
        return x @ self.weight.swapaxes(-1, -2)

    def rows(self, indexes: mx.array) -> mx.array:
        return self.weight[indexes]

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        """With a matrix for each expert, multiply each row of `x` `[N, 1, in]` by its own."""
        dtype = mx.float32 if mx.default_device() == mx.Device(mx.cpu) else x.dtype  # all that the CPU's kernel takes
        weight = self.weight.astype(dtype).swapaxes(1, 2)
        return mx.gather_mm(x.astype(dtype), weight, rhs_indices=experts, sorted_indices=is_sorted).astype(x.dtype)


@dataclass(frozen=True)
class Quantized:
    """As `mx.quantize` gives it. Only the affine mode has `offsets`."""

    weight: mx.array
    scales: mx.array
    offsets: mx.array | None
    group_size: int
    bits: int
    mode: str = "affine"

    def times(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, self.weight, self.scales, self.offsets, **self._format)

    def rows(self, indexes: mx.array) -> mx.array:
        offsets = None if self.offsets is None else self.offsets[indexes]
        return mx.dequantize(self.weight[indexes], self.scales[indexes], offsets, **self._format)

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        parts = self.weight, self.scales, self.offsets
        return mx.gather_qmm(x, *parts, rhs_indices=experts, sorted_indices=is_sorted, **self._format)

    @property
    def _format(self) -> dict[str, Any]:
        return {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}


Matrix: TypeAlias = Floats | Quantized


@dataclass(frozen=True)
class Linear:
    """One matrix, unless a checkpoint has its rows in several formats."""

    parts: tuple[Matrix, ...]
    bias: mx.array | None

    def __call__(self, x: mx.array) -> mx.array:
        result = _side_by_side([part.times(x) for part in self.parts])
        return result if self.bias is None else result + self.bias

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        result = _side_by_side([part.routed(x, experts, is_sorted) for part in self.parts])
        return result if self.bias is None else result + self.bias[experts, None]

    def by_head(self, heads: int) -> "Linear":
        """Return it as a matrix for each head, which takes `[heads, T, in]`."""
        (matrix,) = self.parts
        split = joined([matrix], lambda arrays: arrays[0].reshape(heads, -1, arrays[0].shape[1]))
        return Linear((split,), None if self.bias is None else self.bias.reshape(heads, 1, -1))


def joined(parts: Sequence[Matrix], join: Callable[[list[mx.array]], mx.array]) -> Matrix:
    """Make one of matrices of one format, field by field."""
    arrays: dict[str, Any] = {field: join([getattr(each, field) for each in parts]) for field in _arrays(parts[0])}
    mx.eval(arrays)
    return replace(parts[0], **arrays)


def stacked(experts: Iterable[Sequence[Matrix]], count: int) -> tuple[Matrix, ...] | None:
    """Write each expert's parts into stacks as it comes, so that none is held twice. None if their formats differ."""
    stacks: list[Matrix] = []
    for index, parts in enumerate(experts):
        stacks = stacks or [joined([part], lambda a: mx.zeros((count, *a[0].shape), a[0].dtype)) for part in parts]
        if list(map(_layout, parts)) != list(map(_layout, stacks)):
            return None
        for stack, part in zip(stacks, parts, strict=True):
            for field, array in _arrays(stack).items():
                array[index] = getattr(part, field)
                mx.eval(array)
    return tuple(stacks)


def _arrays(matrix: Matrix) -> dict[str, mx.array]:
    return {field: value for field, value in vars(matrix).items() if isinstance(value, mx.array)}


def _layout(matrix: Matrix) -> list[object]:
    return [value.shape[-2:] if isinstance(value, mx.array) else value for value in vars(matrix).values()]


def _side_by_side(results: list[mx.array]) -> mx.array:
    return mx.concatenate(results, axis=-1) if len(results) > 1 else results[0]
