"""Which types a shard is held and computed in."""

from dataclasses import dataclass

import torch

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
    """

    dtype: torch.dtype
    bits: int | None = None
    in_bags: bool = False

    @property
    def table_bits(self) -> int | None:
        """Of the embedding and the LM head. An error there goes straight into the logits, so they keep 8."""
        return self.bits and 8

    @property
    def name(self) -> str:
        floats = str(self.dtype).removeprefix("torch.")
        return floats if self.bits is None else f"int{self.bits} with {floats}"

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
