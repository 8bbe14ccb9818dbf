"""A shard's weights on the device, as floats or in MLX's quantised format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from infercore import Shard
from infercore.contract import Array
from infercore.models import AttentionSpec, Checkpoint, PackedMatrix
from infercore_mlx.devices import from_host

_GROUP_SIZES = (64, 32)
_NORMS = ("attention_norm", "query_norm", "key_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm")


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
        """Of the embedding and the head. An error there goes straight into the logits, so they keep 8."""
        return self.bits and 8

    def bytes_of(self, parameters: int, bits: int | None) -> int:
        if bits is None:
            return parameters * self.floats.size
        return parameters * bits // 8 + 2 * self.floats.size * parameters // _GROUP_SIZES[0]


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
        product = mx.concatenate([first, *rest], axis=-1) if rest else first
        return product if self.bias is None else product + self.bias


@dataclass(frozen=True)
class Gain:
    weight: mx.array
    bias: mx.array | None


@dataclass(frozen=True)
class Layer:
    """`gains` has the norms that the model has. With a `router`, the MLP's matrices are stacks of the experts'."""

    attention: AttentionSpec
    gains: Mapping[str, Gain]
    qkv: Linear
    attention_out: Linear
    router: mx.array | None
    mlp_in: Linear
    mlp_out: Linear


class Weights:
    """Each tensor is converted as it is read, so loading takes little more than the shard's own size."""

    def __init__(self, checkpoint: Checkpoint, shard: Shard, precision: Precision) -> None:
        self._spec, self._stored, self._precision = checkpoint.spec, checkpoint.weights, precision
        self._expert_bits = precision.bits or checkpoint.packed_bits
        names, is_first, is_last = checkpoint.spec.names, shard.is_first_layer(), shard.is_last_layer()
        self.embedding = self._linear("embedding") if is_first else None
        self.positions = self._gain("positions").weight if is_first and names.positions else None
        self.layers = [self._layer(index) for index in shard.layers]
        self.head = None
        if is_last:
            tied = self.embedding if names.head == names.embedding else None
            self.head = self._gain("final_norm"), tied or self._linear("head")

    def _layer(self, index: int) -> Layer:
        spec, mlp = self._spec, self._stack if self._spec.mlp.experts else self._linear
        return Layer(
            attention=spec.attention_of(index),
            gains={name: self._gain(name, index) for name in _NORMS if spec.names.parts(name)},
            qkv=self._linear("qkv", index),
            attention_out=self._linear("attention_out", index),
            router=self._gain("router", index).weight if spec.mlp.experts else None,
            mlp_in=mlp("mlp_in", index),
            mlp_out=mlp("mlp_out", index),
        )

    def _stack(self, name: str, layer: int) -> Linear:
        assert self._spec.mlp.experts is not None
        stored = (self._stored.read(name, layer, expert).weight for expert in range(self._spec.mlp.experts.count))
        matrices = [self._quantized(self._put(weight), self._expert_bits) for weight in stored]
        fields = [field for field, value in vars(matrices[0]).items() if isinstance(value, mx.array)]
        stacks: dict[str, Any] = {field: mx.stack([getattr(each, field) for each in matrices]) for field in fields}
        mx.eval(stacks)
        return Linear((replace(matrices[0], **stacks),), None)

    def _gain(self, name: str, layer: int | None = None) -> Gain:
        stored = self._stored.read(name, layer)
        return Gain(
            self._put(stored.weight, mx.float32), None if stored.bias is None else self._put(stored.bias, mx.float32)
        )

    def _linear(self, name: str, layer: int | None = None) -> Linear:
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
