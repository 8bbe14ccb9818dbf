"""The default kernels: attention and QK norms as they were timed, for the layers that those can compute."""

from functools import partial

from torch import Tensor

from infercore.models import AttentionSpec
from infercore_torch.kernels import Layout, reference
from infercore_torch.kernels.attention import attend as attend_any_kind
from infercore_torch.kernels.fused import Fused
from infercore_torch.kernels.rope import rotate_and_store
from infercore_torch.kernels.tuning import WIDE_HEAD, Chip
from infercore_torch.mixers import kv_parts
from infercore_torch.proven.attention import attend
from infercore_torch.weights import HeadNorms


class ProvenKernels(Fused):
    def __init__(self, chip: Chip) -> None:
        super().__init__(chip)
        self.rotate_and_store, self.attend = partial(_norm_then_rotate, chip), partial(_attend, chip)


def _norm_then_rotate(
    chip: Chip,
    qkv: Tensor,
    cache: Tensor,
    layout: Layout,
    rotary: Tensor | None,
    norms: HeadNorms | None,
    spec: AttentionSpec,
) -> None:
    reference.norm_heads(qkv, norms)
    rotate_and_store(chip, qkv, cache, layout, rotary, None, spec)


def _attend(
    chip: Chip, qkv: Tensor, cache: Tensor, layout: Layout, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    is_plain = kv_parts(spec) == 2 and spec.window is None and sinks is None and spec.head_dim <= WIDE_HEAD
    if is_plain and len(layout.tiles) == 1:
        return attend(chip, qkv, cache, layout, spec)
    return attend_any_kind(chip, qkv, cache, layout, spec, sinks)
