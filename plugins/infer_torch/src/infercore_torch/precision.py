"""Which types a shard is held and computed in."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch

from infercore.models import Checkpoint
from infercore_torch.ggml import SCHEMES

GROUP = 64
"""How many inputs share a scale and an offset at 4 bits."""
BAG_WIDTH = 96
"""How many outputs share a scale and an offset in `Bags`. Their sums just fit AVX2's registers."""
BAG_BYTES = BAG_WIDTH + 8


@dataclass(frozen=True)
class Precision:
    """`dtype` is that of the matmuls. The residual stream is always float32.

    Attributes:
        bits: Of the layers' weights. None holds them in `dtype`.
        in_bags: Whether 8-bit matrices are `Bags` rather than `Packed`.
        kept_formats: The block formats that are kept as the file has them. `bits` is for the others.
        block_format: The file's main one of those, if it has any.
    """

    dtype: torch.dtype
    bits: int | None = None
    in_bags: bool = False
    kept_formats: frozenset[str] = field(default=frozenset(), repr=False)  # the repr is a key of caches on disk
    block_format: str | None = field(default=None, repr=False)

    @property
    def table_bits(self) -> int | None:
        """Of the embedding and the LM head. An error there goes straight into the logits, so they keep 8."""
        return self.bits and 8

    @property
    def name(self) -> str:
        floats = str(self.dtype).removeprefix("torch.")
        packed = " and ".join(filter(None, (self.block_format, f"int{self.bits}" if self.bits else None)))
        return f"{packed} with {floats}" if packed else floats

    @property
    def block_sizes(self) -> dict[str, float]:
        """The bytes of one weight in each block format that is kept."""
        return {name: SCHEMES[name].weight_size for name in self.kept_formats}

    def keeping(self, checkpoint: Checkpoint, formats: Collection[str]) -> "Precision":
        """Return the one that keeps these block formats, if the checkpoint has any of them."""
        main = next((each.name for each in checkpoint.block_formats if each.name in formats), None)
        return replace(self, kept_formats=frozenset(formats if main else ()), block_format=main)

    def keeping_blocks(self, checkpoint: Checkpoint) -> "Precision":
        """Return the one that keeps a quantised file's common formats, and has 8 bits for the rest unless it has 4.

        What quantised safetensors leave in floats is left so on purpose, and is quantised only on request.
        """
        bits = self.bits if checkpoint.quant_method else self.bits or 8
        has_others = checkpoint.weights.matrix_formats() - SCHEMES.keys()
        return replace(self.keeping(checkpoint, SCHEMES), bits=bits if has_others else None)

    def size_of(self, bits: int | None) -> float:
        """Return the bytes of one weight, with its share of any scales."""
        if bits is None:
            return self.dtype.itemsize
        if bits == 8 and self.in_bags:
            return BAG_BYTES / BAG_WIDTH
        return bits / 8 + (2 * self.dtype.itemsize / GROUP if bits == 4 else 0)


def has_bags() -> bool:
    """torch may yet drop these operators, along with its other quantised ones."""
    has_operator = hasattr(torch.ops.quantized, "embedding_bag_byte_rowwise_offsets")
    return has_operator and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def choose_precision(
    device: torch.device, dtype: str | None, quantize: str | None, stored: str, *, exceeds_float16: bool = False
) -> Precision:
    """Fill in what the user left open. `stored` is the checkpoint's own type."""
    bits = {"none": None, "int8": 8, "int4": 4}[quantize or ("int8" if device.type == "cpu" else "none")]
    if dtype is None and device.type == "cpu":
        # On x86, torch's own packed kernels are fast only in bfloat16.
        dtype = "float32" if bits is None or (bits == 8 and has_bags()) else "bfloat16"
    elif dtype is None:
        lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        dtype = "float16" if stored == "bfloat16" and lacks_bfloat16 else stored
        if dtype == "float16" and exceeds_float16:
            dtype = "float32" if lacks_bfloat16 else "bfloat16"
    return Precision(getattr(torch, dtype), bits)
