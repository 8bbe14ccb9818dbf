"""A checkpoint's weights in one layout, whatever the family."""

from dataclasses import dataclass

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.blocks import BlockMatrix
from infercore.models.names import LARGE, OF_A_LAYER, OF_EACH_EXPERT, Stored
from infercore.models.packed import PackedMatrix
from infercore.models.spec import DecoderSpec
from infercore.models.tables import BlockTable, Table
from infercore.models.tensors import TensorReader


@dataclass(frozen=True)
class Affine:
    """A matrix `[out, in]` or a norm's gain `[out]`, with its bias `[out]`. Both keep the checkpoint's dtype.

    A matrix that is stored quantised, and a gain that is stored with an offset, come as float32.
    """

    weight: Array
    bias: Array | None = None


class DecoderWeights:
    """Each call reads from disk and keeps nothing, and checks the shape against the spec."""

    def __init__(self, spec: DecoderSpec, reader: TensorReader) -> None:
        self._spec = spec
        self._reader = reader

    def shape(self, name: str, layer: int | None = None) -> tuple[int, ...]:
        """The shape of one of `WeightNames` or `LayerNames`, with no reading. Unlike layers need their index."""
        spec, hidden = self._spec, self._spec.hidden_size
        if name in OF_A_LAYER:
            return spec.layers[layer or 0].shapes[name]
        table = spec.vocab_size, hidden
        ends = {"embedding": table, "positions": (spec.context_length, hidden), "final_norm": (hidden,), "head": table}
        if name == "layer_embedding":
            return spec.vocab_size, sum(each.input_size for each in spec.layers)
        return ends[name]

    def read(self, name: str, layer: int | None = None, expert: int | None = None) -> Affine:
        """Read one of `WeightNames` or `LayerNames`. Those that each layer or expert has need its index."""
        return self._read(self._parts(name, layer, expert), self.shape(name, layer), expert)

    def table(self, name: str) -> Table:
        """Open `embedding` or `layer_embedding` where it lies, to read rows as they are needed."""
        (part,) = self._parts(name, None, None)
        stored = self._spec.names.as_stored(part.name + part.suffix, self._reader)
        return BlockTable((self.blocks(name) or [self._reader.matrix(stored, self.shape(name))])[0])

    def read_packed(self, name: str, layer: int | None = None) -> tuple[list[PackedMatrix], Array | None] | None:
        """Read a matrix that is stored quantised, as it is: its parts from top to bottom, and its bias. Else None."""
        parts, shape = self._parts(name, layer, None), self.shape(name, layer)
        plain = (part for part in parts if part.order is None and not part.transposed_heads)
        matrices = [matrix for part in plain if (matrix := self._packed(part, shape[-1], None))]
        if len(matrices) < len(parts):
            return None
        if (rows := sum(len(matrix.codes) for matrix in matrices)) != shape[0]:
            raise ModelError(f"The quantised {name} has {rows} rows, but config.json implies {shape[0]}.")
        return matrices, self._bias(parts, shape, None)

    def blocks(self, name: str, layer: int | None = None, expert: int | None = None) -> list[BlockMatrix]:
        """Return a matrix's parts from top to bottom, unread, each in its block format. Safetensors have none."""
        return []

    def matrix_formats(self) -> set[str]:
        """Return the names of the block formats of the embedding, the LM head and the layers' large matrices."""
        parts = self.blocks("embedding") + self.blocks("head")
        for index, layer in enumerate(self._spec.layers):
            for name in filter(layer.names.parts, LARGE):
                parts += self.blocks(name, index, 0 if layer.ffn.experts and name in OF_EACH_EXPERT else None)
        return {part.format.name for part in parts}

    def bias(self, name: str, layer: int | None = None, expert: int | None = None) -> Array | None:
        """Read only a weight's bias."""
        return self._bias(self._parts(name, layer, expert), self.shape(name, layer), expert)

    def embedding(self) -> Array:
        """`[V, H]`."""
        return self.read("embedding").weight

    def positions(self) -> Array | None:
        """`[context_length, H]`, if the model learned its positions."""
        return None if self._spec.names.positions is None else self.read("positions").weight

    def layer(self, index: int) -> dict[str, Affine]:
        """Each of `LayerNames` that this layer has. Experts are left out, to be read one by one."""
        layer = self._spec.layers[index]
        left_out = OF_EACH_EXPERT if layer.ffn.experts else ()
        return {name: self.read(name, index) for name in OF_A_LAYER if layer.names.parts(name) and name not in left_out}

    def head(self) -> dict[str, Affine]:
        """`final_norm` and `head`."""
        return {name: self.read(name) for name in ("final_norm", "head")}

    def _parts(self, name: str, layer: int | None, expert: int | None) -> list[Stored]:
        names = self._spec.layers[layer or 0].names if name in OF_A_LAYER else self._spec.names
        return [self._chosen(part, layer, expert) for part in names.parts(name)]

    def _chosen(self, part: Stored, layer: int | None, expert: int | None) -> Stored:
        return self._spec.names.chosen(part, layer, expert, self._reader)

    def _read(self, parts: list[Stored], shape: tuple[int, ...], expert: int | None) -> Affine:
        weights = []
        for part in parts:
            heads = part.transposed_heads
            if packed := self._packed(part, shape[0] // heads if heads else shape[-1], expert):
                weight = packed.unpack()
            else:
                weight = self._tensor(part, part.suffix, expert)
                weight = weight.T if part.transposed else weight
            weights.append((part.name + part.suffix, adjusted(_ordered(weight, part), part)))
        return Affine(_stack(weights, shape), self._bias(parts, shape, expert))

    def _bias(self, parts: list[Stored], shape: tuple[int, ...], expert: int | None) -> Array | None:
        biases = [
            (part.name + part.bias_suffix, _ordered(self._tensor(part, part.bias_suffix, expert), part))
            for part in parts
            if part.bias
        ]
        return _stack(biases, shape[:1]) if biases else None

    def _packed(self, part: Stored, columns: int, expert: int | None) -> PackedMatrix | None:
        if self._spec.names.as_stored(f"{part.name}.scales", self._reader) not in self._reader:
            return None
        scales, offsets = (self._tensor(part, suffix, expert) for suffix in (".scales", ".biases"))
        codes = self._tensor(part, ".weight", expert, packed=True)
        return PackedMatrix.checked(part.name, codes, scales, offsets, columns)

    def _tensor(self, part: Stored, suffix: str, expert: int | None, *, packed: bool = False) -> Array:
        name = self._spec.names.as_stored(part.name + suffix, self._reader)
        return self._reader.read(name, packed=packed, index=expert if part.stacked else None)


def adjusted(weight: Array, part: Stored) -> Array:
    """Apply to rows that are in order whatever else `part` says of them."""
    if part.offset or part.factor != 1:
        weight = weight.astype(np.float32) * np.float32(part.factor) + part.offset
    if heads := part.transposed_heads:
        weight = weight.reshape(heads, len(weight) // heads, -1).swapaxes(1, 2).reshape(-1, len(weight) // heads)
    return weight


def _ordered(tensor: Array, part: Stored) -> Array:
    if part.order is None:
        return tensor
    if tensor.shape[:1] != (rows := part.rows or len(part.order),):
        raise ModelError(f"The shape of {part.name} is {tensor.shape}, but config.json implies {rows} rows.")
    return tensor[list(part.order)]


def _stack(tensors: list[tuple[str, Array]], shape: tuple[int, ...]) -> Array:
    shapes = [tensor.shape for _, tensor in tensors]
    if any(not part or part[1:] != shape[1:] for part in shapes) or sum(part[0] for part in shapes) != shape[0]:
        found = " + ".join(map(str, shapes))
        raise ModelError(f"The shape of {' + '.join(dict(tensors))} is {found}, but config.json implies {shape}.")
    first, *rest = (tensor for _, tensor in tensors)
    return np.concatenate([first, *rest]) if rest else first
