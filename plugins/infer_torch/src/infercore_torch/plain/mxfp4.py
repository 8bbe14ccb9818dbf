"""MXFP4 on the plain path. torch has no kernel for it, so a matmul unpacks a tile of rows at a time."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from infercore.models import BlockMatrix
from infercore_torch.arena import Arena
from infercore_torch.ggml import SCHEMES
from infercore_torch.packing import row_slices


@dataclass(frozen=True)
class Mxfp4:
    """A matrix as the file has it.

    Attributes:
        blocks: uint8 `[outputs, inputs / 32 * 17]`. A block is an exponent, and 16 bytes with the weights `i` and
            `i + 16`. Those are unpacked side by side, and the inputs are put in that order.
    """

    blocks: Tensor

    @classmethod
    def of(cls, parts: list[BlockMatrix], arena: Arena) -> "Mxfp4":
        blocks, end = arena.empty((sum(map(len, parts)), parts[0].row_bytes), torch.uint8), 0
        for piece in (part[span] for part in parts for span in row_slices((len(part), part.columns), arena.device)):
            blocks[end : (end := end + len(piece))] = torch.from_numpy(piece.read())
        return cls(blocks)

    def multiply(self, bias: Tensor | None, x: Tensor) -> Tensor:
        paired = x.float().unflatten(1, (-1, 2, 16)).mT.flatten(1)
        tiles = row_slices((len(self.blocks), x.shape[1]), x.device)
        result = torch.cat([paired @ _unpacked(self.blocks[tile]).T for tile in tiles], 1)
        return (result if bias is None else result.add_(bias)).to(x.dtype)

    def look_up(self, indexes: Tensor) -> Tensor:
        """Return rows of the matrix."""
        return _unpacked(self.blocks.index_select(0, indexes)).view(len(indexes), -1, 16, 2).mT.flatten(1)


def _unpacked(rows: Tensor) -> Tensor:
    blocks = rows.view(-1, 17).int()
    indexes = torch.add(blocks[:, 1:], blocks[:, :1], alpha=256).flatten()
    return _pairs(rows.device).index_select(0, indexes).view(torch.float32).view(len(rows), -1)


@cache
def _pairs(device: torch.device) -> Tensor:
    """The two float32 weights of each exponent and byte, as one int64, since a look-up costs the same at any width."""
    levels = torch.tensor(SCHEMES["MXFP4"].levels, dtype=torch.float64, device="cpu")
    scales = torch.tensor([2.0**power for power in range(-128, 128)], dtype=torch.float64, device="cpu")
    weights = scales[:, None, None] * torch.cartesian_prod(levels, levels).flip(1)
    return weights.float().view(torch.int64).flatten().to(device)
