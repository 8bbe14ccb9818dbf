"""A checkpoint's weights in one layout, whatever the family."""

from dataclasses import dataclass

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.spec import DecoderSpec, Stored
from infercore.models.tensors import TensorReader


@dataclass(frozen=True)
class Affine:
    """A matrix `[out, in]` or a norm's gain `[out]`, with its bias `[out]`. Both keep the checkpoint's dtype."""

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
        stored = getattr(self._spec.names, name)
        return self._read(stored if isinstance(stored, tuple) else (stored,), self.shape(name), layer)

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

    def _read(self, parts: tuple[Stored, ...], shape: tuple[int, ...], layer: int | None) -> Affine:
        weights, biases = {}, {}
        for part in parts:
            name = part.name.format(layer=layer)
            weight = self._tensor(f"{name}.weight")
            weights[f"{name}.weight"] = weight.T if part.transposed else weight
            if part.bias:
                biases[f"{name}.bias"] = self._tensor(f"{name}.bias")
        return Affine(_stack(weights, shape), _stack(biases, shape[:1]) if biases else None)

    def _tensor(self, name: str) -> Array:
        return self._reader.read(self._spec.names.as_stored(name, self._reader))


def _stack(tensors: dict[str, Array], shape: tuple[int, ...]) -> Array:
    shapes = [tensor.shape for tensor in tensors.values()]
    if any(not part or part[1:] != shape[1:] for part in shapes) or sum(part[0] for part in shapes) != shape[0]:
        found = " + ".join(map(str, shapes))
        raise ModelError(f"The shape of {' + '.join(tensors)} is {found}, but config.json implies {shape}.")
    first, *rest = tensors.values()
    return np.concatenate([first, *rest]) if rest else first
