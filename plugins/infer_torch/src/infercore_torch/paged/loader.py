"""The tuned path's matrices, for its own kernels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from infercore.contract import Array
from infercore.models import MlpSpec
from infercore_torch.arena import Arena, Scratch
from infercore_torch.kernels import Kernels
from infercore_torch.matmul import RoutedMatmul, Routing, RoutingRule
from infercore_torch.packing import Rows, packed_pieces, place
from infercore_torch.planes import FLOATS, PlanarMatrix, Planes
from infercore_torch.weights import Loader


@dataclass(frozen=True)
class _Matrix:
    """Its parts from top to bottom. There is one, unless a file has it in several formats.

    Attributes:
        bias: `[experts, outputs]`.
    """

    parts: list[PlanarMatrix]
    bias: Array | None


@dataclass(frozen=True)
class PagedLoader(Loader[_Matrix]):
    kernels: Kernels

    def matrix(self, name: str, layer: int | None, bits: int | None) -> _Matrix:
        return self._read(name, layer, bits, None, self.arena)

    def matmul(self, matrix: _Matrix, mlp: MlpSpec | None = None) -> RoutedMatmul:
        matmuls, end, kernels = [], 0, self.kernels
        for part in matrix.parts:
            own = slice(end, end := end + len(part) // part.experts)
            bias = self.bias(None if matrix.bias is None else matrix.bias[:, own].ravel())
            matmuls.append(kernels.matmul(part, bias, mlp if len(matrix.parts) == 1 else None))

        def joined(x: Tensor, routing: Routing | None = None) -> Tensor:
            result = torch.cat([matmul(x, routing) for matmul in matmuls], 1)
            return result if mlp is None else kernels.activate(result, mlp)

        return matmuls[0] if len(matmuls) == 1 else joined

    def embedding(self, table: _Matrix) -> Callable[[Tensor], Tensor]:
        return table.parts[0].look_up

    def experts(self, layer: int, mlp: MlpSpec, rule: RoutingRule) -> Callable[[Tensor, Tensor], Tensor]:
        first = self.matmul(self._stack("mlp_in", layer, rule.spec.count), mlp)
        second, kernels = self.matmul(self._stack("mlp_out", layer, rule.spec.count)), self.kernels

        def mix(x: Tensor, logits: Tensor) -> Tensor:
            routing = kernels.route(logits, rule)
            return kernels.combine(second(first(x, routing), routing), routing)

        return mix

    def _stack(self, name: str, layer: int, count: int) -> _Matrix:
        parts, biases = list[PlanarMatrix](), []
        for expert in range(count):
            own = self._read(name, layer, self.precision.bits, expert, Scratch(self.arena.device))
            parts = parts or [part.for_experts(count, self.arena) for part in own.parts]
            for whole, part in zip(parts, own.parts, strict=True):
                whole.planes.put(expert * len(part), part.planes)
            biases += [] if own.bias is None else [own.bias]
        return _Matrix(parts, np.concatenate(biases) if biases else None)

    def _read(self, name: str, layer: int | None, bits: int | None, expert: int | None, arena: Arena) -> _Matrix:
        stored, bias = self.stored(name, layer, expert)
        parts = [
            PlanarMatrix.of(each, arena) if isinstance(each, list) else self._converted(each, bits, arena)
            for each in stored
        ]
        return _Matrix(parts, None if bias is None else bias[None])

    def _converted(self, rows: Rows, bits: int | None, arena: Arena) -> PlanarMatrix:
        dtype = self.precision.dtype
        if bits is None:
            return PlanarMatrix(FLOATS, Planes(place(rows, dtype, arena)), rows.shape[1])
        return PlanarMatrix.of_packed(packed_pieces(rows, bits, dtype, arena.device), rows.shape, bits, arena)
