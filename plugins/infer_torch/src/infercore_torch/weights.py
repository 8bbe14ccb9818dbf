"""One shard's weights on a device, read a tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from infercore import Shard
from infercore.contract import Array
from infercore.models import Checkpoint, NormSpec
from infercore_torch.arena import Arena
from infercore_torch.fbgemm import Bags
from infercore_torch.matmul import Matmul, dense_matmul, unpadded
from infercore_torch.packing import Packed, pack, place
from infercore_torch.precision import Precision

_Matrix: TypeAlias = Tensor | Packed | Bags


@dataclass(frozen=True)
class Norm:
    """`gain` and `bias` are float32 `[H]`. `dtype` is that of the result."""

    spec: NormSpec
    gain: Tensor
    bias: Tensor | None
    dtype: torch.dtype


@dataclass(frozen=True)
class Ends:
    """Only the first shard has the tables, and only the last has the LM head.

    Attributes:
        embedding: Takes ids `[T]` and returns new float32 `[T, H]`.
    """

    embedding: Callable[[Tensor], Tensor] | None
    positions: Tensor | None
    head: tuple[Norm, Matmul] | None


@dataclass(frozen=True)
class Loader:
    """`packed_matmul` makes the matmul with a packed matrix on this device."""

    checkpoint: Checkpoint
    precision: Precision
    arena: Arena
    packed_matmul: Callable[[Packed], Matmul]

    def ends(self, shard: Shard) -> Ends:
        spec, bits = self.checkpoint.spec, self.precision.table_bits
        table = embedding = positions = head = None
        if shard.is_first_layer():
            table, _ = self.matrix("embedding", None, bits)
            embedding = partial(_look_up, table, spec.hidden_size)
            if (learned := self.checkpoint.weights.positions()) is not None:
                positions = place(learned, torch.float32, self.arena)
        if shard.is_last_layer():
            is_shared = spec.names.head == spec.names.embedding
            matrix, bias = (table, None) if is_shared and table is not None else self.matrix("head", None, bits)
            head = self.norm("final_norm", None), self.matmul("head", None, matrix, bias)
        return Ends(embedding, positions, head)

    def norm(self, name: str, layer: int | None) -> Norm:
        stored = self.checkpoint.weights.read(name, layer)
        bias = None if stored.bias is None else place(stored.bias, torch.float32, self.arena)
        gain = place(stored.weight, torch.float32, self.arena)
        return Norm(self.checkpoint.spec.norm, gain, bias, self.precision.dtype)

    def matrix(
        self, name: str, layer: int | None, bits: int | None, expert: int | None = None
    ) -> tuple[_Matrix, Tensor | None]:
        stored, dtype = self.checkpoint.weights.read(name, layer, expert), self.precision.dtype
        bias = None if stored.bias is None else place(stored.bias, dtype, self.arena)
        if bits is None:
            return place(stored.weight, dtype, self.arena), bias
        if bits == 8 and self.precision.in_bags:
            return Bags.of(stored.weight, self.arena), bias
        return pack(stored.weight, bits, dtype, self.arena), bias

    def matmul(self, name: str, layer: int | None, matrix: _Matrix, bias: Tensor | None) -> Matmul:
        if isinstance(matrix, Tensor):
            return dense_matmul(matrix, bias)
        if isinstance(matrix, Bags):
            return partial(matrix.multiply, bias)
        return unpadded(self.packed_matmul(matrix), matrix, self.checkpoint.weights.shape(name, layer), bias)


@dataclass(frozen=True)
class LayerLoader:
    """Loads one layer's weights, by their names in `LayerNames`."""

    loader: Loader
    index: int

    @property
    def epsilon(self) -> float:
        return self.loader.checkpoint.spec.norm.epsilon

    def has(self, name: str) -> bool:
        return bool(self.loader.checkpoint.spec.layers[self.index].names.parts(name))

    def read(self, name: str) -> Array:
        return self.loader.checkpoint.weights.read(name, self.index).weight

    def floats(self, array: Array) -> Tensor:
        return place(array, torch.float32, self.loader.arena)

    def norm(self, name: str) -> Norm:
        return self.loader.norm(name, self.index)

    def matmul(self, name: str, expert: int | None = None) -> Matmul:
        loader = self.loader
        return loader.matmul(name, self.index, *loader.matrix(name, self.index, loader.precision.bits, expert))


def _look_up(table: _Matrix, width: int, tokens: Tensor) -> Tensor:
    if isinstance(table, Tensor):
        return table.index_select(0, tokens).float()
    if isinstance(table, Bags):
        return table.look_up(tokens)
    return table.codes.index_select(0, tokens)[:, :width].float() * table.scales.index_select(0, tokens)[:, None]
