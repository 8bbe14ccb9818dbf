"""The plain path's matrices, for torch's own kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from infercore.models import MlpSpec
from infercore_torch.fbgemm import Bags
from infercore_torch.kernels import reference
from infercore_torch.layers.mlp import Mlp
from infercore_torch.matmul import Matmul, RoutingRule, dense_matmul, packed_matmul, unpadded
from infercore_torch.packing import Packed, Rows, StoredRows, pack, place
from infercore_torch.weights import Loader


@dataclass(frozen=True)
class _Matrix:
    held: Tensor | Packed | Bags
    shape: tuple[int, ...]
    bias: Tensor | None


class PlainLoader(Loader[_Matrix]):
    def matrix(self, name: str, layer: int | None, bits: int | None, expert: int | None = None) -> _Matrix:
        weights, dtype = self.checkpoint.weights, self.precision.dtype
        rows: Rows
        if blocks := weights.blocks(name, layer, expert):
            rows, bias = StoredRows(blocks), weights.bias(name, layer, expert)
        else:
            stored = weights.read(name, layer, expert)
            rows, bias = stored.weight, stored.bias
        held: Tensor | Packed | Bags
        if bits is None:
            held = place(rows, dtype, self.arena)
        else:
            is_bagged = bits == 8 and self.precision.in_bags
            held = Bags.of(rows, self.arena) if is_bagged else pack(rows, bits, dtype, self.arena)
        return _Matrix(held, rows.shape, self.bias(bias))

    def matmul(self, matrix: _Matrix, mlp: MlpSpec | None = None) -> Matmul:
        held, bias = matrix.held, matrix.bias
        if isinstance(held, Tensor):
            multiply = dense_matmul(held, bias)
        elif isinstance(held, Bags):
            multiply = partial(held.multiply, bias)
        else:
            multiply = unpadded(self.packed_matmul(held), held, matrix.shape, bias)
        return multiply if mlp is None else lambda x: self.activate(multiply(x), mlp)

    def packed_matmul(self, matrix: Packed) -> Matmul:
        return packed_matmul(matrix)

    def activate(self, x: Tensor, mlp: MlpSpec) -> Tensor:
        return reference.activate(x, mlp)

    def embedding(self, table: _Matrix) -> Callable[[Tensor], Tensor]:
        return partial(_look_up, table.held, table.shape[1])

    def experts(self, layer: int, mlp: MlpSpec, rule: RoutingRule) -> Callable[[Tensor, Tensor], Tensor]:
        read = partial(self.matrix, layer=layer, bits=self.precision.bits)
        experts = [
            Mlp(self.matmul(read("mlp_in", expert=expert), mlp), self.matmul(read("mlp_out", expert=expert)))
            for expert in range(rule.spec.count)
        ]
        return partial(_mix, experts, rule)


def _look_up(table: Tensor | Packed | Bags, width: int, tokens: Tensor) -> Tensor:
    if isinstance(table, Tensor):
        return table.index_select(0, tokens).float()
    if isinstance(table, Bags):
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
