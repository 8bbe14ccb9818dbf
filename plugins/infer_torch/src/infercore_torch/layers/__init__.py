"""A module for each kind of layer. Each sees a batch as `T` flat positions."""

from typing import Protocol

from torch import Tensor

from infercore_torch.delta_rule import DeltaRule
from infercore_torch.weights import HeadNorms


class Caches(Protocol):
    """One pass's view of the caches. Only it knows which sequence each position belongs to.

    `layer` is an index into the model's layers, and `qkv` `[T, qkv_size]` may be overwritten.
    """

    def attend(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        """Apply any norms, cache the keys and the values, and return the attention's result `[T, output_size]`.

        `sinks` is float32 `[heads]`.
        """

    def recur(self, layer: int, qkv: Tensor, rates: Tensor, rule: DeltaRule) -> Tensor:
        """Advance each sequence's state, and return float32 `[T, value_heads, value_dim]`, before its norm."""
