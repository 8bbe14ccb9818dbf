"""Which types a shard is held and computed in."""

from dataclasses import dataclass, replace
from functools import cached_property

import mlx.core as mx

from infercore import EngineConfig
from infercore.models import FLOATS, Checkpoint
from infercore_mlx import blocks

GROUP_SIZES = (64, 32)


@dataclass(frozen=True)
class Precision:
    """`dtype` is that of the matmuls, and of the scales of quantised matrices.

    Attributes:
        bits: What matrices are quantised to. None keeps them as floats, or as MLX has packed them.
        block_format: The main one of those that keep the file's own codes, if any do. `bits` is for the others.
        plain_size: The bytes of a weight that is stored beside those in floats or MLX's format, if it is kept too.
    """

    dtype: str
    bits: int | None
    block_format: str | None = None
    plain_size: float | None = None

    @cached_property
    def floats(self) -> mx.Dtype:
        dtype: mx.Dtype = getattr(mx, self.dtype)
        return dtype

    @property
    def table_bits(self) -> int | None:
        """Of the embedding and the LM head. An error there goes straight into the logits, so they keep 8."""
        return self.bits and 8

    @property
    def block_sizes(self) -> dict[str, float]:
        """The bytes of one weight in each block format that is kept."""
        sizes = {name: blocks.weight_size(name, self.floats) for name in blocks.BITS} if self.block_format else {}
        return sizes | ({each.name: self.plain_size for each in FLOATS} if self.plain_size else {})

    def size_of(self, bits: int | None) -> float:
        """The bytes of one weight, with its share of its group's scale and offset."""
        return self.floats.size if bits is None else bits / 8 + 2 * self.floats.size / GROUP_SIZES[0]


def choose_precision(checkpoint: Checkpoint, config: EngineConfig, device: str) -> Precision:
    """Fill in what the user left open."""
    dtype, bits = checkpoint.dtype, {"int8": 8, "int4": 4}.get(config.quantize or "none")
    if not checkpoint.block_formats or config.quantize == "none":
        return Precision(config.dtype or ("float32" if device == "cpu" else dtype), bits)
    main = next((each.name for each in checkpoint.block_formats if each.name in blocks.BITS), None)
    kept = blocks.BITS.keys() | {each.name for each in FLOATS if bits is None}
    others = (bits or 8) if checkpoint.weights.matrix_formats() - kept else None
    # MLX wants scales in the activations' type, and the file's are float16, but for MXFP4's exponents. Where
    # a norm follows each block, as in Gemma 3, nothing in training keeps the block's own result small enough for that.
    dtype = "bfloat16" if main == "MXFP4" or "post_norms" in checkpoint.spec.features else "float16"
    precision = Precision(config.dtype or ("float32" if device == "cpu" else dtype), others, main)
    return precision if bits else replace(precision, plain_size=precision.size_of(checkpoint.packed_bits))
