"""Which types a shard is held and computed in."""

from dataclasses import dataclass

import torch

GROUP = 64
"""How many inputs share a scale and an offset at 4 bits."""


@dataclass(frozen=True)
class Precision:
    """`dtype` is that of the products. The residual stream is always float32.

    Attributes:
        bits: Of the layers' weights. None holds them in `dtype`.
    """

    dtype: torch.dtype
    bits: int | None = None

    @property
    def table_bits(self) -> int | None:
        """Of the embedding and the head. An error there goes straight into the logits, so they keep 8."""
        return self.bits and 8

    @property
    def name(self) -> str:
        floats = str(self.dtype).removeprefix("torch.")
        return floats if self.bits is None else f"int{self.bits} with {floats}"

    def bytes_of(self, parameters: int, bits: int | None) -> int:
        if bits is None:
            return parameters * self.dtype.itemsize
        return parameters * bits // 8 + (2 * self.dtype.itemsize * parameters // GROUP if bits == 4 else 0)


def choose_precision(device: torch.device, dtype: str | None, quantize: str | None, stored: str) -> Precision:
    """Fill in what the user left open. `stored` is the checkpoint's own type."""
    bits = {"none": None, "int8": 8, "int4": 4}[quantize or ("int8" if device.type == "cpu" else "none")]
    if dtype is None and device.type == "cpu":
        dtype = "float32" if bits is None else "bfloat16"  # on x86, torch's packed kernels are fast for nothing else
    elif dtype is None:
        lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        dtype = "float16" if stored == "bfloat16" and lacks_bfloat16 else stored
    return Precision(getattr(torch, dtype), bits)
