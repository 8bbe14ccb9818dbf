"""The operations of a forward pass. `reference` has them in plain torch, and `fused` as Triton kernels."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from infercore.models import AttentionSpec, MlpSpec
from infercore_torch.delta_rule import DeltaRule
from infercore_torch.matmul import RoutedMatmul, Routing, RoutingRule
from infercore_torch.planes import PlanarMatrix
from infercore_torch.weights import HeadNorms, Norm

PAGE_SIZE = 16
"""Positions in a page of the KV cache."""
CHUNK_SIZE = 32
"""Positions that the gated delta rule's kernels solve at once."""
LONGEST_STEP = 16
"""Positions of a row that the kernels for decoding take: a token with all its drafts."""


class Tiles(NamedTuple):
    """`spans` `[N, 2]` has the first and the count of up to `size` neighbours of one sequence. A count may be 0."""

    spans: Tensor
    size: int


@dataclass(frozen=True)
class Layout:
    """Where a batch's positions are in the paged cache. The tensors are contiguous int32.

    Attributes:
        places: `[T, 3]`: each position's token id, its index in its sequence, and that sequence's row of `table`.
        tiles: Each position is in one tile. Short rows and prompts have tiles of their own sizes.
        table: `[slots, pages]`: each sequence's pages, in order.
    """

    places: Tensor
    tiles: tuple[Tiles, ...]
    table: Tensor


@dataclass(frozen=True)
class Runs:
    """Where a batch's rows are in the pool of recurrent state. The tensors are contiguous int32, and may be empty.

    A run is a row's first index in the batch, its length, the buffer that it reads its state from, and the buffer that
    it writes its state to. The two may be the same, but no run reads a buffer that another writes.

    Attributes:
        steps: `[N, 4]`: the runs of up to `LONGEST_STEP` positions, or of none.
        prompts: `[M, 4]`: the longer ones.
        chunks: `[Q, 2]`: for every `CHUNK_SIZE` positions of those, the run's index and the chunk's offset in it.
    """

    steps: Tensor
    prompts: Tensor
    chunks: Tensor


class Kernels(Protocol):
    """Tensors are contiguous. A layer's `cache` is `[pages, kv_parts, kv_heads, PAGE_SIZE, head_dim]`, keys first."""

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to float32 `residual` `[T, H]` in place, and return the norm of the sum."""

    def activate(self, x: Tensor, mlp: MlpSpec) -> Tensor:
        """Turn the fused gate and up projections into the down projection's input. `x` may be overwritten."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        layout: Layout,
        rotary: Tensor | None,
        norms: HeadNorms | None,
        spec: AttentionSpec,
    ) -> None:
        """Apply any norms and RoPE to the queries in place and to the keys, and cache any keys and values.

        `rotary` is float32 `[context, 2, rotated dimensions / 2]`: the cosines, and then the sines.
        """

    def tile_sizes(self, spec: AttentionSpec, cache: Tensor) -> tuple[int, int]:
        """Return the most positions in a tile of a short row, and in one of a prompt."""

    def attend(self, qkv: Tensor, cache: Tensor, layout: Layout, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
        """Return the causal attention of the queries in `qkv` over the cache, `[T, output_size]`."""

    def convolve(self, qkv: Tensor, history: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
        """Return the SiLU of each run's causal convolution. `history` is that of a `State` with an entry a buffer."""

    def delta_rule(self, convolved: Tensor, rates: Tensor, matrices: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
        """Advance each run's `matrices` likewise, and return float32 `[T, value_heads, value_dim]`."""

    def gated_norm(self, x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
        """Return each head's RMS norm of float32 `x` `[T, heads, D]`, times the SiLU of `gate` `[T, heads * D]`."""

    def matmul(self, matrix: PlanarMatrix, bias: Tensor | None, mlp: MlpSpec | None) -> RoutedMatmul:
        """Return what gives `x @ matrix.T + bias`, through the activation of any `mlp`."""

    def route(self, logits: Tensor, rule: RoutingRule) -> Routing:
        """Choose each position's experts from the router's float32 logits `[T, count]`."""

    def combine(self, results: Tensor, routing: Routing) -> Tensor:
        """Add up the pairs' `results` by their shares, and return float32 `[T, H]`."""

    def sample(self, logits: Tensor, controls: Tensor, count: int) -> Tensor:
        """Make the `count` draws that `infercore_torch.controls` has laid out, and return int32 `[count, 2]`.

        Each has its token, and then the bits of its greatest float32 logit, which is finite unless none could be drawn.
        """
