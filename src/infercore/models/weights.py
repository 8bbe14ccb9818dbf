"""A checkpoint's weights in one layout, whatever the family."""

from dataclasses import dataclass

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.packed import PackedMatrix
from infercore.models.spec import DecoderSpec, Stored
from infercore.models.tensors import TensorReader


@dataclass(frozen=True)
class Affine:
    """A matrix `[out, in]` or a norm's gain `[out]`, with its bias `[out]`. Both keep the checkpoint's dtype.

    A matrix that is stored quantised is unpacked to float32.
    """

    weight: Array
    bias: Array | None = None


class DecoderWeights:
    """Each call reads from disk and keeps nothing, and checks the shape against the spec."""

    def __init__(self, spec: DecoderSpec, reader: TensorReader) -> None:
        self._spec = spec
        self._reader = reader

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of one of `WeightNames`, with no reading."""
        spec, hidden = self._spec, self._spec.hidden_size
        return {
            "embedding": (spec.vocab_size, hidden),
            "positions": (spec.context_length, hidden),
            "attention_norm": (hidden,),
            "qkv": (spec.qkv_size, hidden),
            "attention_out": (hidden, spec.attention.query_size),
            "mlp_norm": (hidden,),
            "mlp_in": (spec.mlp_in_size, hidden),
            "mlp_out": (hidden, spec.mlp.size),
            "final_norm": (hidden,),
            "head": (spec.vocab_size, hidden),
        }[name]

    def read(self, name: str, layer: int | None = None) -> Affine:
        """Read one of `WeightNames`. Those that each layer has need its index."""
        return self._read(self._parts(name), self.shape(name), layer)

    def read_packed(self, name: str, layer: int | None = None) -> tuple[list[PackedMatrix], Array | None] | None:
        """Read a matrix that is stored quantised, as it is: its parts from top to bottom, and its bias. Else None."""
        parts, shape = self._parts(name), self.shape(name)
        matrices = [matrix for part in parts if (matrix := self._packed(part.name.format(layer=layer), shape))]
        if len(matrices) < len(parts):
            return None
        if (rows := sum(len(matrix.codes) for matrix in matrices)) != shape[0]:
            raise ModelError(f"The quantised {name} has {rows} rows, but config.json implies {shape[0]}.")
        return matrices, self._bias(parts, shape, layer)

    def embedding(self) -> Array:
        """`[V, H]`."""
        return self.read("embedding").weight

    def positions(self) -> Array | None:
        """`[context_length, H]`, if the model learned its positions."""
        return None if self._spec.names.positions is None else self.read("positions").weight

    def layer(self, index: int) -> dict[str, Affine]:
        """`attention_norm`, `qkv`, `attention_out`, `mlp_norm`, `mlp_in` and `mlp_out`, as in `WeightNames`."""
        names = ("attention_norm", "qkv", "attention_out", "mlp_norm", "mlp_in", "mlp_out")
        return {name: self.read(name, index) for name in names}

    def head(self) -> dict[str, Affine]:
        """`final_norm` and `head`."""
        return {name: self.read(name) for name in ("final_norm", "head")}

    def _parts(self, name: str) -> tuple[Stored, ...]:
        stored = getattr(self._spec.names, name)
        return stored if isinstance(stored, tuple) else (stored,)

    def _read(self, parts: tuple[Stored, ...], shape: tuple[int, ...], layer: int | None) -> Affine:
        weights = {}
        for part in parts:
            name = part.name.format(layer=layer)
            if packed := self._packed(name, shape):
                weights[f"{name}.weight"] = packed.unpack()
            else:
                weight = self._tensor(f"{name}.weight")
                weights[f"{name}.weight"] = weight.T if part.transposed else weight
        return Affine(_stack(weights, shape), self._bias(parts, shape, layer))

    def _bias(self, parts: tuple[Stored, ...], shape: tuple[int, ...], layer: int | None) -> Array | None:
        names = [f"{part.name.format(layer=layer)}.bias" for part in parts if part.bias]
        return _stack({name: self._tensor(name) for name in names}, shape[:1]) if names else None

    def _packed(self, name: str, shape: tuple[int, ...]) -> PackedMatrix | None:
        if self._spec.names.as_stored(f"{name}.scales", self._reader) not in self._reader:
            return None
        scales, offsets = self._tensor(f"{name}.scales"), self._tensor(f"{name}.biases")
        return PackedMatrix.checked(name, self._tensor(f"{name}.weight", packed=True), scales, offsets, shape[-1])

    def _tensor(self, name: str, *, packed: bool = False) -> Array:
        return self._reader.read(self._spec.names.as_stored(name, self._reader), packed=packed)


def _stack(tensors: dict[str, Array], shape: tuple[int, ...]) -> Array:
    shapes = [tensor.shape for tensor in tensors.values()]
    if any(not part or part[1:] != shape[1:] for part in shapes) or sum(part[0] for part in shapes) != shape[0]:
        found = " + ".join(map(str, shapes))
        raise ModelError(f"The shape of {' + '.join(tensors)} is {found}, but config.json implies {shape}.")
    first, *rest = tensors.values()
    return np.concatenate([first, *rest]) if rest else first
