"""How matrices are stored at each `--quantize`."""

from dataclasses import dataclass

FLOAT_BITS = 32


@dataclass(frozen=True)
class Format:
    """Float32, or integers with one scale for each `block_size` inputs."""

    bits: int
    block_size: int = 1

    @property
    def name(self) -> str:
        return "float32" if self.bits == FLOAT_BITS else f"int{self.bits}-block{self.block_size}"

    @property
    def loaded_size(self) -> float:
        """The bytes that ONNX Runtime takes for one weight. It keeps two floats for each block."""
        return self.bits / 8 + (0 if self.bits == FLOAT_BITS else 8 / self.block_size)


@dataclass(frozen=True)
class Precision:
    name: str
    layers: Format
    head: Format


PRECISIONS = {
    "none": Precision("float32", Format(FLOAT_BITS), Format(FLOAT_BITS)),
    "int8": Precision("int8", Format(8, 32), Format(8, 32)),
    # The 4-bit kernel is bound by its work for each block, so blocks are longer, and a zero point makes up for that.
    # An error in the LM head goes straight into the logits, so it keeps 8 bits.
    "int4": Precision("int4", Format(4, 64), Format(8, 64)),
}
