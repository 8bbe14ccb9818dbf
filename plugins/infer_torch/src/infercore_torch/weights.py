"""One shard's weights on a device, read a tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from infercore import Shard
from infercore.models import Checkpoint, NormSpec
from infercore_torch.arena import Arena
from infercore_torch.devices import return_unused_memory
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
class Layer:
    """None is what the model lacks.

    Attributes:
        head_gains: Float32 `[heads + kv_heads, head_dim]`, for the norms of the query and key heads.
        router: Float32 `[experts, H]`.
        mlps: The two products of the MLP, or of each expert.
    """

    attention_norm: Norm
    qkv: Matmul
    head_gains: Tensor | None
    attention_out: Matmul
    attention_post_norm: Norm | None
    mlp_norm: Norm | None
    router: Tensor | None
    mlps: tuple[tuple[Matmul, Matmul], ...]
    mlp_post_norm: Norm | None


@dataclass(frozen=True)
class Weights:
    """Only the first shard has the tables, and only the last has the head.

    Attributes:
        embedding: Takes ids `[T]` and returns new float32 `[T, H]`.
    """

    embedding: Callable[[Tensor], Tensor] | None
    positions: Tensor | None
    layers: tuple[Layer, ...]
    head: tuple[Norm, Matmul] | None


@dataclass(frozen=True)
class Loader:
    """`packed_matmul` makes the product with a packed matrix on this device."""

    checkpoint: Checkpoint
    precision: Precision
    arena: Arena
    packed_matmul: Callable[[Packed], Matmul]

    def load(self, shard: Shard) -> Weights:
        # The largest tensors come first, while there is the most room for the copy that is read from disk.
        spec, bits = self.checkpoint.spec, self.precision.table_bits
        table = embedding = positions = head = None
        if shard.is_first_layer():
            table, _ = self._matrix("embedding", None, bits)
            embedding = partial(_look_up, table, spec.hidden_size)
            if (learned := self.checkpoint.weights.positions()) is not None:
                positions = place(learned, torch.float32, self.arena)
        if shard.is_last_layer():
            is_shared = spec.names.head == spec.names.embedding
            matrix, bias = (table, None) if is_shared and table is not None else self._matrix("head", None, bits)
            head = self._norm("final_norm", None), self._product("head", matrix, bias)
        return Weights(embedding, positions, tuple(map(self._layer, shard.layers)), head)

    def _layer(self, index: int) -> Layer:
        spec, read = self.checkpoint.spec, self.checkpoint.weights.read
        names, head_gains = spec.names, None

        def product(name: str, expert: int | None = None) -> Matmul:
            return self._product(name, *self._matrix(name, index, self.precision.bits, expert))

        def post_norm(name: str) -> Norm | None:  # its result joins the float32 stream, and may not fit float16
            return replace(self._norm(name, index), dtype=torch.float32) if names.parts(name) else None

        if names.query_norm is not None:
            counts = {"query_norm": spec.attention.heads, "key_norm": spec.attention.kv_heads}
            gains = [np.tile(read(name, index).weight, (count, 1)) for name, count in counts.items()]
            head_gains = place(np.concatenate(gains), torch.float32, self.arena)
        experts = range(spec.mlp.experts.count) if spec.mlp.experts else [None]
        return_unused_memory(self.arena.device)
        return Layer(
            attention_norm=self._norm("attention_norm", index),
            qkv=product("qkv"),
            head_gains=head_gains,
            attention_out=product("attention_out"),
            attention_post_norm=post_norm("attention_post_norm"),
            mlp_norm=self._norm("mlp_norm", index) if names.mlp_norm else None,
            router=place(read("router", index).weight, torch.float32, self.arena) if names.router else None,
            mlps=tuple((product("mlp_in", expert), product("mlp_out", expert)) for expert in experts),
            mlp_post_norm=post_norm("mlp_post_norm"),
        )

    def _norm(self, name: str, layer: int | None) -> Norm:
        stored = self.checkpoint.weights.read(name, layer)
        bias = None if stored.bias is None else place(stored.bias, torch.float32, self.arena)
        gain = place(stored.weight, torch.float32, self.arena)
        return Norm(self.checkpoint.spec.norm, gain, bias, self.precision.dtype)

    def _matrix(
        self, name: str, layer: int | None, bits: int | None, expert: int | None = None
    ) -> tuple[_Matrix, Tensor | None]:
        stored, dtype = self.checkpoint.weights.read(name, layer, expert), self.precision.dtype
        bias = None if stored.bias is None else place(stored.bias, dtype, self.arena)
        if bits is None:
            return place(stored.weight, dtype, self.arena), bias
        if bits == 8 and self.precision.in_bags:
            return Bags.of(stored.weight, self.arena), bias
        return pack(stored.weight, bits, dtype, self.arena), bias

    def _product(self, name: str, matrix: _Matrix, bias: Tensor | None) -> Matmul:
        if isinstance(matrix, Tensor):
            return dense_matmul(matrix, bias)
        if isinstance(matrix, Bags):
            return partial(matrix.multiply, bias)
        return unpadded(self.packed_matmul(matrix), matrix, self.checkpoint.weights.shape(name), bias)


def _look_up(table: _Matrix, width: int, tokens: Tensor) -> Tensor:
    if isinstance(table, Tensor):
        return table.index_select(0, tokens).float()
    if isinstance(table, Bags):
        return table.look_up(tokens)
    return table.codes.index_select(0, tokens)[:, :width].float() * table.scales.index_select(0, tokens)[:, None]
