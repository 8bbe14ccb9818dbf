"""A shard's weights on the device, as floats or in MLX's quantised format."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from infercore.contract import Array
from infercore.models import Checkpoint, NormSpec, PackedMatrix
from infercore_mlx.devices import from_host

_GROUP_SIZES = (64, 32)


@dataclass(frozen=True)
class Precision:
    """`bits` is what was asked for. None keeps each matrix as the checkpoint has it."""

    dtype: str
    bits: int | None

    @cached_property
    def floats(self) -> mx.Dtype:
        dtype: mx.Dtype = getattr(mx, self.dtype)
        return dtype

    @property
    def table_bits(self) -> int | None:
        """Of the embedding and the LM head. An error there goes straight into the logits, so they keep 8."""
        return self.bits and 8

    def size_of(self, bits: int | None) -> float:
        """The bytes of one weight, with its share of its group's scale and offset."""
        return self.floats.size if bits is None else bits / 8 + 2 * self.floats.size / _GROUP_SIZES[0]


@dataclass(frozen=True)
class Floats:
    """`[out, in]`."""

    weight: mx.array

    def times(self, x: mx.array) -> mx.array:
        return x @ self.weight.T

    def rows(self, indexes: mx.array) -> mx.array:
        return self.weight[indexes]

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        """With a matrix for each expert, multiply each row of `x` `[N, 1, in]` by its own."""
        dtype = mx.float32 if mx.default_device() == mx.Device(mx.cpu) else x.dtype  # all that the CPU's kernel takes
        weight = self.weight.astype(dtype).swapaxes(1, 2)
        return mx.gather_mm(x.astype(dtype), weight, rhs_indices=experts, sorted_indices=is_sorted).astype(x.dtype)


@dataclass(frozen=True)
class Quantized:
    """As `mx.quantize` gives it."""

    weight: mx.array
    scales: mx.array
    offsets: mx.array
    group_size: int
    bits: int

    def times(self, x: mx.array) -> mx.array:
        return mx.quantized_matmul(x, self.weight, self.scales, self.offsets, True, self.group_size, self.bits)

    def rows(self, indexes: mx.array) -> mx.array:
        parts = self.weight[indexes], self.scales[indexes], self.offsets[indexes]
        return mx.dequantize(*parts, self.group_size, self.bits)

    def routed(self, x: mx.array, experts: mx.array, is_sorted: bool) -> mx.array:
        parts, size = (self.weight, self.scales, self.offsets), self.group_size
        return mx.gather_qmm(x, *parts, rhs_indices=experts, group_size=size, bits=self.bits, sorted_indices=is_sorted)


@dataclass(frozen=True)
class Linear:
    """One matrix, unless a checkpoint has its rows in several formats."""

    parts: tuple[Floats | Quantized, ...]
    bias: mx.array | None

    def __call__(self, x: mx.array) -> mx.array:
        first, *rest = (part.times(x) for part in self.parts)
        result = mx.concatenate([first, *rest], axis=-1) if rest else first
        return result if self.bias is None else result + self.bias


@dataclass(frozen=True)
class Norm:
    """Its result is float32."""

    spec: NormSpec
    gain: mx.array
    bias: mx.array | None

    def __call__(self, x: mx.array) -> mx.array:
        if self.spec.kind == "layer":
            return mx.fast.layer_norm(x.astype(mx.float32), self.gain, self.bias, self.spec.epsilon)
        normed = mx.fast.rms_norm(x.astype(mx.float32), self.gain, self.spec.epsilon)
        return normed if self.bias is None else normed + self.bias


class Loader:
    """Reads the weights of one `layer`, or with none, those at the model's two ends.

    Each tensor is converted as it is read, so loading takes little more than the shard's own size.
    """

    def __init__(self, checkpoint: Checkpoint, precision: Precision, layer: int | None = None) -> None:
        self._spec, self._stored, self._precision, self._layer = checkpoint.spec, checkpoint.weights, precision, layer
        self._names = self._spec.names if layer is None else self._spec.layers[layer].names
        self._expert_bits = precision.bits or checkpoint.packed_bits
        self.dtype, self.epsilon = precision.floats, self._spec.norm.epsilon

    def has(self, name: str) -> bool:
        return bool(self._names.parts(name))

    def floats(self, name: str) -> mx.array:
        """Return a small weight in float32, whatever the precision."""
        return self._put(self._stored.read(name, self._layer).weight, mx.float32)

    def norm(self, name: str) -> Norm:
        stored = self._stored.read(name, self._layer)
        bias = None if stored.bias is None else self._put(stored.bias, mx.float32)
        return Norm(self._spec.norm, self._put(stored.weight, mx.float32), bias)

    def stack(self, name: str, experts: int) -> Floats | Quantized:
        """Return every expert's matrix, with the experts as a first dimension."""
        stored = (self._stored.read(name, self._layer, expert).weight for expert in range(experts))
        matrices = [self._quantized(self._put(weight), self._expert_bits) for weight in stored]
        fields = [field for field, value in vars(matrices[0]).items() if isinstance(value, mx.array)]
        stacks: dict[str, Any] = {field: mx.stack([getattr(each, field) for each in matrices]) for field in fields}
        mx.eval(stacks)
        return replace(matrices[0], **stacks)

    def linear(self, name: str) -> Linear:
        layer = self._layer
        bits = self._precision.table_bits if layer is None else self._precision.bits
        parts: list[Floats | Quantized]
        # Quantising a second time could only lose, unless it saves memory.
        if (packed := self._stored.read_packed(name, layer)) and max(each.bits for each in packed[0]) <= (bits or 8):
            alike = groupby(packed[0], lambda each: (each.bits, each.group_size))
            parts, bias = [self._joined(list(matrices)) for _, matrices in alike], packed[1]
        else:
            stored = self._stored.read(name, layer)
            parts, bias = [self._quantized(self._put(stored.weight), bits)], stored.bias
        return Linear(tuple(parts), None if bias is None else self._put(bias))

    def _joined(self, matrices: list[PackedMatrix]) -> Quantized:
        codes = self._put(np.concatenate([each.codes for each in matrices]), mx.uint32)
        scales = self._put(np.concatenate([each.scales for each in matrices]))
        offsets = self._put(np.concatenate([each.offsets for each in matrices]))
        return Quantized(codes, scales, offsets, matrices[0].group_size, matrices[0].bits)

    @staticmethod
    def _quantized(weight: mx.array, bits: int | None) -> Floats | Quantized:
        if bits is None or (size := next((size for size in _GROUP_SIZES if weight.shape[1] % size == 0), None)) is None:
            return Floats(weight)
        codes, scales, offsets = mx.quantize(weight, size, bits)
        mx.eval(codes, scales, offsets)
        return Quantized(codes, scales, offsets, size, bits)

    def _put(self, array: Array, dtype: mx.Dtype | None = None) -> mx.array:
        mx.eval(placed := from_host(array, dtype or self._precision.floats))
        return placed
