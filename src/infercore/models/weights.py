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

    def embedding(self) -> Array:
        """`[V, H]`."""
        return self._read((self._spec.names.embedding,), (self._spec.vocab_size, self._spec.hidden_size)).weight

    def positions(self) -> Array | None:
        """`[context_length, H]`, if the model learned its positions."""
        spec = self._spec
        stored = spec.names.positions
        return None if stored is None else self._read((stored,), (spec.context_length, spec.hidden_size)).weight

    def layer(self, index: int) -> dict[str, Affine]:
        """`attention_norm`, `qkv`, `attention_out`, `mlp_norm`, `mlp_in` and `mlp_out`, as in `WeightNames`."""
        spec, names, hidden = self._spec, self._spec.names, self._spec.hidden_size
        return {
            "attention_norm": self._read((names.attention_norm,), (hidden,), index),
            "qkv": self._read(names.qkv, (spec.qkv_size, hidden), index),
            "attention_out": self._read((names.attention_out,), (hidden, spec.attention.query_size), index),
            "mlp_norm": self._read((names.mlp_norm,), (hidden,), index),
            "mlp_in": self._read(names.mlp_in, (spec.mlp_in_size, hidden), index),
            "mlp_out": self._read((names.mlp_out,), (hidden, spec.mlp.size), index),
        }

    def head(self) -> dict[str, Affine]:
        """`final_norm` and `head`."""
        spec = self._spec
        return {
            "final_norm": self._read((spec.names.final_norm,), (spec.hidden_size,)),
            "head": self._read((spec.names.head,), (spec.vocab_size, spec.hidden_size)),
        }

    def _read(self, parts: tuple[Stored, ...], shape: tuple[int, ...], layer: int | None = None) -> Affine:
        weights, biases = {}, {}
        for part in parts:
            name = part.name.format(layer=layer)
            weight = self._tensor(f"{name}.weight")
            weights[f"{name}.weight"] = weight.T if part.transposed else weight
            if part.bias:
                biases[f"{name}.bias"] = self._tensor(f"{name}.bias")
        return Affine(_stack(weights, shape), _stack(biases, shape[:1]) if biases else None)

    def _tensor(self, name: str) -> Array:
        short = name.removeprefix(self._spec.names.optional_prefix)
        return self._reader.read(short if short in self._reader else name)


def _stack(tensors: dict[str, Array], shape: tuple[int, ...]) -> Array:
    shapes = [tensor.shape for tensor in tensors.values()]
    if any(not part or part[1:] != shape[1:] for part in shapes) or sum(part[0] for part in shapes) != shape[0]:
        found = " + ".join(map(str, shapes))
        raise ModelError(f"The shape of {' + '.join(tensors)} is {found}, but config.json implies {shape}.")
    first, *rest = tensors.values()
    return np.concatenate([first, *rest]) if rest else first
