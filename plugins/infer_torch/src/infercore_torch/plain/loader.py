"""The plain path's matrices, for torch's own kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from infercore.models import BlockMatrix, MlpSpec
from infercore_torch.fbgemm import Bags
from infercore_torch.kernels import reference
from infercore_torch.layers.mlp import Mlp
from infercore_torch.matmul import Matmul, RoutingRule, dense_matmul, packed_matmul, unpadded
from infercore_torch.packing import Packed, Rows, StoredRows, pack, place
from infercore_torch.plain.mxfp4 import Mxfp4
from infercore_torch.weights import Loader

_Held: TypeAlias = Tensor | Packed | Bags | Mxfp4


@dataclass(frozen=True)
class _Part:
    held: _Held
    shape: tuple[int, ...]
    bias: Tensor | None


class PlainLoader(Loader[list[_Part]]):
    """A matrix has one part, unless only some of its rows stay in a block format."""

    def matrix(self, name: str, layer: int | None, bits: int | None, expert: int | None = None) -> list[_Part]:
        (stored, bias), parts, end = self.stored(name, layer, expert), [], 0
        for each in stored:
            shape = (StoredRows(each) if isinstance(each, list) else each).shape
            own = slice(end, end := end + shape[0])
            parts.append(_Part(self._held(each, bits), shape, self.bias(None if bias is None else bias[own])))
        return parts

    def matmul(self, matrix: list[_Part], mlp: MlpSpec | None = None) -> Matmul:
        matmuls = [self._matmul(part) for part in matrix]
        multiply = matmuls[0] if len(matmuls) == 1 else lambda x: torch.cat([each(x) for each in matmuls], 1)
        return multiply if mlp is None else lambda x: self.activate(multiply(x), mlp)

    def packed_matmul(self, matrix: Packed) -> Matmul:
        return packed_matmul(matrix)

    def activate(self, x: Tensor, mlp: MlpSpec) -> Tensor:
        return reference.activate(x, mlp)

    def embedding(self, table: list[_Part]) -> Callable[[Tensor], Tensor]:
        return partial(_look_up, table[0].held, table[0].shape[1])

    def experts(self, layer: int, mlp: MlpSpec, rule: RoutingRule) -> Callable[[Tensor, Tensor], Tensor]:
        read = partial(self.matrix, layer=layer, bits=self.precision.bits)
        experts = [
            Mlp(self.matmul(read("mlp_in", expert=expert), mlp), self.matmul(read("mlp_out", expert=expert)))
            for expert in range(rule.spec.count)
        ]
        return partial(_mix, experts, rule)

    def _held(self, rows: Rows | list[BlockMatrix], bits: int | None) -> _Held:
        dtype = self.precision.dtype
        if isinstance(rows, list):
            return Mxfp4.of(rows, self.arena)
        if bits is None:
            return place(rows, dtype, self.arena)
        is_bagged = bits == 8 and self.precision.in_bags
        return Bags.of(rows, self.arena) if is_bagged else pack(rows, bits, dtype, self.arena)

    def _matmul(self, part: _Part) -> Matmul:
        held, bias = part.held, part.bias
        if isinstance(held, Tensor):
            return dense_matmul(held, bias)
        if isinstance(held, Packed):
            return unpadded(self.packed_matmul(held), held, part.shape, bias)
        return partial(held.multiply, bias)


def _look_up(table: _Held, width: int, tokens: Tensor) -> Tensor:
    if isinstance(table, Tensor):
        return table.index_select(0, tokens).float()
    if isinstance(table, Bags | Mxfp4):
        return table.look_up(tokens)
    return table.codes.index_select(0, tokens)[:, :width].float() * table.scales.index_select(0, tokens)[:, None]


def _mix(experts: list[Mlp], rule: RoutingRule, x: Tensor, logits: Tensor) -> Tensor:
    """The host reads which experts were chosen, and launches only those."""
    routing = reference.route(logits, rule)
    chosen = routing.chosen.flatten()
    order = chosen.argsort(stable=True)
    dealt = x.index_select(0, order // rule.spec.chosen).split(torch.bincount(chosen.cpu()).tolist())
    results = torch.cat([experts[expert](rows) for expert, rows in enumerate(dealt) if len(rows)])
    return reference.combine(results.index_select(0, order.argsort()), routing)
