"""The paged engine, as it is unless `kernels=experimental` is asked for."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from infercore.models import MlpSpec
from infercore_torch.arena import Arena
from infercore_torch.kernels import Kernels
from infercore_torch.matmul import Matmul
from infercore_torch.packing import Packed
from infercore_torch.paged.engine import PagedEngine
from infercore_torch.plain.loader import PlainLoader
from infercore_torch.proven.packed import multiply
from infercore_torch.proven.sorting import BYTES_PER_LOGIT, ROWS_AT_ONCE, SortingSampler
from infercore_torch.weights import Loader


@dataclass(frozen=True)
class _PackedLoader(PlainLoader):
    kernels: Kernels

    def packed_matmul(self, matrix: Packed) -> Matmul:
        return partial(multiply, matrix)

    def activate(self, x: Tensor, mlp: MlpSpec) -> Tensor:
        return self.kernels.activate(x, mlp)


class ProvenEngine(PagedEngine):
    """The host routes an MoE, so it can have no graphs. A file's blocks have only the experimental matmul."""

    has_step_tiles = False

    def loader(self, arena: Arena) -> Loader[Any]:
        if self.precision.block_format:
            return super().loader(arena)
        return _PackedLoader(self.checkpoint, self.precision, arena, self.kernels)

    def sampler(self) -> SortingSampler:
        return SortingSampler(self.kernels, self.device)

    def workspace_bytes(self) -> int:
        return super().workspace_bytes() + min(self.most_draws, ROWS_AT_ONCE) * self.spec.vocab_size * BYTES_PER_LOGIT
