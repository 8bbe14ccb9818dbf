"""One shard's weights on a device, read a tensor at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from infercore import Shard
from infercore.contract import Array
from infercore.models import BlockMatrix, Checkpoint, MlpSpec, NormSpec
from infercore_torch.arena import Arena
from infercore_torch.matmul import Matmul, RoutingRule
from infercore_torch.packing import Rows, StoredRows, place
from infercore_torch.precision import Precision

_Matrix = TypeVar("_Matrix")


@dataclass(frozen=True)
class Norm:
    """`gain` and `bias` are float32 `[H]`. `dtype` is that of the result."""

    spec: NormSpec
    gain: Tensor
    bias: Tensor | None
    dtype: torch.dtype


@dataclass(frozen=True)
class HeadNorms:
    """The RMS norms of query and key heads. `gains` is float32, with a row for each of them."""

    gains: Tensor
    epsilon: float


@dataclass(frozen=True)
class Ends:
    """Only the first shard has the tables, and only the last has the LM head.

    Attributes:
        embedding: Takes ids `[T]` and returns new float32 `[T, H]`.
    """

    embedding: Callable[[Tensor], Tensor] | None
    positions: Tensor | None
    token_types: Tensor | None
    head: tuple[Norm, Matmul] | None


@dataclass(frozen=True)
class Loader(ABC, Generic[_Matrix]):
    """The plain and the tuned path each have their own kinds of matrix."""

    checkpoint: Checkpoint
    precision: Precision
    arena: Arena

    @abstractmethod
    def matrix(self, name: str, layer: int | None, bits: int | None) -> _Matrix:
        """Read a matrix with its bias."""

    @abstractmethod
    def matmul(self, matrix: _Matrix, mlp: MlpSpec | None = None) -> Matmul:
        """With `mlp`, the result has been through its activation."""

    @abstractmethod
    def embedding(self, table: _Matrix) -> Callable[[Tensor], Tensor]: ...

    @abstractmethod
    def experts(self, layer: int, mlp: MlpSpec, rule: RoutingRule) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function of `x` and the router's float32 logits, which gives the sum of the experts' shares."""

    def ends(self, shard: Shard) -> Ends:
        spec, bits = self.checkpoint.spec, self.precision.table_bits
        table = embedding = positions = types = head = None
        if shard.is_first_layer():
            table = self.matrix("embedding", None, bits)
            embedding = self.embedding(table)
            if (learned := self.checkpoint.weights.positions()) is not None:
                positions = place(learned, torch.float32, self.arena)
            if spec.token_types:
                types = place(self.checkpoint.weights.read("token_types").weight, torch.float32, self.arena)
        if shard.is_last_layer() and spec.pools:
            head = replace(self.norm("final_norm", None), dtype=torch.float32), lambda states: states
        elif shard.is_last_layer():
            is_shared = spec.names.head == spec.names.embedding and not spec.head_rows
            matrix = table if is_shared and table is not None else self.matrix("head", None, bits)
            head = self.norm("final_norm", None), self.matmul(matrix)
        return Ends(embedding, positions, types, head)

    def stored(
        self, name: str, layer: int | None, expert: int | None
    ) -> tuple[Sequence[Rows | list[BlockMatrix]], Array | None]:
        """Return a matrix's parts from top to bottom, and its bias. A list is of one block format, which is kept."""
        weights, kept = self.checkpoint.weights, self.precision.kept_formats
        if not (blocks := weights.blocks(name, layer, expert)):
            whole = weights.read(name, layer, expert)
            return [whole.weight], whole.bias
        runs = groupby(blocks, lambda each: each.format.name in kept and each.format)
        parts = [list(run) if block_format else StoredRows(list(run)) for block_format, run in runs]
        return parts, weights.bias(name, layer, expert)

    def norm(self, name: str, layer: int | None) -> Norm:
        stored = self.checkpoint.weights.read(name, layer)
        bias = None if stored.bias is None else place(stored.bias, torch.float32, self.arena)
        gain = place(stored.weight, torch.float32, self.arena)
        return Norm(self.checkpoint.spec.norm, gain, bias, self.precision.dtype)

    def bias(self, array: Array | None) -> Tensor | None:
        return None if array is None else place(array, self.precision.dtype, self.arena)


@dataclass(frozen=True)
class LayerLoader:
    """Loads one layer's weights, by their names in `LayerNames`."""

    loader: Loader[Any]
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

    def optional(self, name: str) -> Tensor | None:
        """Return a small weight as float32, if the layer has it."""
        return self.floats(self.read(name)) if self.has(name) else None

    def norm(self, name: str) -> Norm:
        return self.loader.norm(name, self.index)

    def wide_norm(self, name: str) -> Norm:
        """Return a norm whose result stays float32."""
        return replace(self.norm(name), dtype=torch.float32)

    def matmul(self, name: str, mlp: MlpSpec | None = None) -> Matmul:
        loader = self.loader
        return loader.matmul(loader.matrix(name, self.index, loader.precision.bits), mlp)
