"""Which tensors each converted file holds, and where. All of it follows from the spec, so a file has no header."""

import math
from dataclasses import dataclass

import numpy as np

from infercore import Shard
from infercore.models import DecoderSpec, LayerSpec, Stored
from infercore_onnx.precision import FLOAT_BITS, Format, Precision

FORMAT_VERSION = 1
"""Names the cache's folder. Raise it when the bytes of any file would change."""

_ALIGNMENT = 64


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Part:
    """One file: a layer, or the LM head. Its tensors are such as `qkv.weight` or `mlp_in.7.scales`."""

    def __init__(self, name: str, matrix_format: Format) -> None:
        self.name = name
        self.format = matrix_format
        self.file_name = f"{name}.{matrix_format.name}.bin"
        self.tensors: dict[str, Tensor] = {}
        self.matrices: dict[str, tuple[int, int]] = {}
        self.size = 0

    def add_floats(self, name: str, stored: Stored | None, *shape: int) -> None:
        """Add a norm or a router, which is never quantised, if the model has it."""
        if stored is not None:
            self._add(f"{name}.weight", "float32", shape)
            if stored.bias:
                self._add(f"{name}.bias", "float32", shape[:1])

    def add_matrix(self, name: str, stored: Stored, rows: int, columns: int) -> None:
        self.matrices[name] = rows, columns
        bits, block_size = self.format.bits, self.format.block_size
        if bits == FLOAT_BITS:
            self._add(f"{name}.weight", "float32", (rows, columns))
        else:
            blocks = -(-columns // block_size)
            self._add(f"{name}.weight", "uint8", (rows, blocks, block_size * bits // 8))
            self._add(f"{name}.scales", "float32", (rows, blocks))
            if bits == 4:
                self._add(f"{name}.zero_points", "uint8", (rows, -(-blocks // 2)))
        if stored.bias:
            self._add(f"{name}.bias", "float32", (rows,))

    def _add(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        tensor = self.tensors[name] = Tensor(dtype, shape, -(-self.size // _ALIGNMENT) * _ALIGNMENT)
        self.size = tensor.offset + tensor.size


class Layout:
    """The files that one shard needs. No file depends on the split, so another split reuses them."""

    def __init__(self, spec: DecoderSpec, shard: Shard, precision: Precision) -> None:
        self.layers = {index: _layer(spec.layers[index], index, precision.layers) for index in shard.layers}
        used = (spec.attention_of(index).rotary for index in shard.layers)
        self.rotaries = list(dict.fromkeys(filter(None, used)))
        self.head = _head(spec, precision.head) if shard.is_last_layer() else None

    @property
    def graph_parts(self) -> list[Part]:
        """The parts that ONNX Runtime loads. The embedding stays on disk."""
        return [*self.layers.values(), *([self.head] if self.head else [])]


def _layer(layer: LayerSpec, index: int, matrix_format: Format) -> Part:
    part, names, shapes = Part(f"layer{index}", matrix_format), layer.names, layer.shapes
    part.add_floats("attention_norm", names.attention_norm, *shapes["attention_norm"])
    for name in ("qkv", "attention_out"):
        part.add_matrix(name, names.parts(name)[0], *shapes[name])
    part.add_floats("mlp_norm", names.mlp_norm, *shapes["mlp_norm"])
    for suffix in [f".{expert}" for expert in range(layer.ffn.experts.count)] if layer.ffn.experts else [""]:
        for name in ("mlp_in", "mlp_out"):
            part.add_matrix(name + suffix, names.parts(name)[0], *shapes[name])
    for name in ("router", "query_norm", "key_norm", "attention_post_norm", "mlp_post_norm"):
        part.add_floats(name, getattr(names, name), *shapes[name])
    return part


def _head(spec: DecoderSpec, matrix_format: Format) -> Part:
    part = Part("head", matrix_format)
    part.add_floats("final_norm", spec.names.final_norm, spec.hidden_size)
    part.add_matrix("head", spec.names.head, spec.vocab_size, spec.hidden_size)
    return part
