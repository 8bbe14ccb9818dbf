"""A shard's weights on the device, as floats or in MLX's quantised format."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import mlx.core as mx
import numpy as np

from infercore.contract import Array
from infercore.models import BlockMatrix, Checkpoint, NormSpec, PackedMatrix
from infercore_mlx.blocks import repacked
from infercore_mlx.devices import from_host, trim_freed_buffers
from infercore_mlx.matrices import Floats, Linear, Matrix, Quantized, joined, stacked
from infercore_mlx.precision import GROUP_SIZES, Precision

_WEIGHTS_AT_ONCE = 1 << 20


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
        self._packed_bits = checkpoint.packed_bits
        self.dtype, self.epsilon = precision.floats, self._spec.norm.epsilon

    def has(self, name: str) -> bool:
        return bool(self._names.parts(name))

    def floats(self, name: str, dtype: mx.Dtype = mx.float32) -> mx.array:
        """Return a small weight, whatever the precision."""
        return self._put(self._stored.read(name, self._layer).weight, dtype)

    def exact(self, name: str) -> Linear:
        """Return a small matrix with its bias, in float32."""
        weight, bias = self._in_float32(name)
        return Linear((Floats(weight),), bias)

    def norm(self, name: str) -> Norm:
        return Norm(self._spec.norm, *self._in_float32(name))

    def any_norm(self, name: str) -> Callable[[mx.array], mx.array]:
        """The same, but one that the layer lacks changes nothing."""
        return self.norm(name) if self.has(name) else lambda x: x

    def stack(self, name: str, count: int) -> Linear:
        """Return every expert's matrix and bias, with the experts as a first dimension."""
        experts, bits = range(count), self._precision.bits
        parts = stacked((self._parts(name, expert, bits) for expert in experts), count)
        if parts is None:  # one stack has one format
            parts = stacked(([self._from_floats(name, each, bits or self._packed_bits)] for each in experts), count)
        assert parts is not None
        biases = [bias for expert in experts if (bias := self._stored.bias(name, self._layer, expert)) is not None]
        return Linear(parts, self._put(np.stack(biases)) if biases else None)

    def linear(self, name: str) -> Linear:
        parts = self._parts(name, None, self._precision.table_bits if self._layer is None else self._precision.bits)
        bias = self._stored.bias(name, self._layer)
        return Linear(tuple(parts), None if bias is None else self._put(bias))

    def _parts(self, name: str, expert: int | None, bits: int | None) -> list[Matrix]:
        """Keep the stored codes where MLX can compute on them. `bits` is for any other matrix."""
        trim_freed_buffers()
        packed = self._stored.read_packed(name, self._layer, expert)
        # Quantising a second time could only lose, unless it saves memory.
        if packed and max(each.bits for each in packed[0]) <= (bits or 8):
            alike = groupby(packed[0], lambda each: (each.bits, each.group_size))
            return [self._joined(list(matrices)) for _, matrices in alike]
        if parts := self._stored.blocks(name, self._layer, expert):
            return self._from_blocks(parts, bits)
        return [self._from_floats(name, expert, bits)]

    def _from_floats(self, name: str, expert: int | None, bits: int | None) -> Matrix:
        return self._quantized(self._put(self._stored.read(name, self._layer, expert).weight), bits)

    def _in_float32(self, name: str) -> tuple[mx.array, mx.array | None]:
        stored = self._stored.read(name, self._layer)
        return self._put(stored.weight, mx.float32), None if stored.bias is None else self._put(stored.bias, mx.float32)

    def _from_blocks(self, parts: list[BlockMatrix], bits: int | None) -> list[Matrix]:
        """Read a few rows at a time. Neighbouring parts that are held alike become one."""
        kept, step = self._precision.block_sizes, max(_WEIGHTS_AT_ONCE // parts[0].columns, 1)
        matrices = []
        for block_format, run in groupby(parts, lambda each: each.format if each.format.name in kept else None):
            rows = (part[first : first + step] for part in run for first in range(0, len(part), step))
            if block_format and block_format.size > 1:
                pieces: list[Matrix] = [repacked(each, self.dtype) for each in rows]
            else:
                pieces = [self._quantized(self._put(each.floats()), None if block_format else bits) for each in rows]
            matrices.append(joined(pieces, mx.concatenate))
        return matrices

    def _joined(self, matrices: list[PackedMatrix]) -> Quantized:
        codes = self._put(np.concatenate([each.codes for each in matrices]), mx.uint32)
        scales = self._put(np.concatenate([each.scales for each in matrices]))
        offsets = self._put(np.concatenate([each.offsets for each in matrices]))
        return Quantized(codes, scales, offsets, matrices[0].group_size, matrices[0].bits)

    @staticmethod
    def _quantized(weight: mx.array, bits: int | None) -> Matrix:
        if bits is None or (size := next((size for size in GROUP_SIZES if weight.shape[1] % size == 0), None)) is None:
            return Floats(weight)
        codes, scales, offsets = mx.quantize(weight, size, bits)
        mx.eval(codes, scales, offsets)
        return Quantized(codes, scales, offsets, size, bits)

    def _put(self, array: Array, dtype: mx.Dtype | None = None) -> mx.array:
        mx.eval(placed := from_host(array, dtype or self._precision.floats))
        return placed
