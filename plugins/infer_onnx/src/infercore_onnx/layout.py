"""Which tensors each converted file holds, and where. All of it follows from the spec, so a file has no header."""

import math
from dataclasses import dataclass

import numpy as np

from infercore import Shard
from infercore.models import DecoderSpec, Stored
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
    """One file: a layer, or the head. Its tensors are such as `qkv.weight` or `mlp_in.7.scales`."""

    def __init__(self, name: str, matrix_format: Format) -> None:
        self.name = name
        self.format = matrix_format
        self.file_name = f"{name}.{matrix_format.name}.bin"
        self.tensors: dict[str, Tensor] = {}
        self.matrices: dict[str, tuple[int, int]] = {}
        self.size = 0

    @property
    def loaded_bytes(self) -> int:
        floats = self.tensors["router.weight"].size if "router.weight" in self.tensors else 0
        return floats + self.format.loaded_bytes(sum(rows * columns for rows, columns in self.matrices.values()))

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
        self.layers = {index: _layer(spec, index, precision.layers) for index in shard.layers}
        used = (spec.attention_of(index).rotary for index in shard.layers)
        self.rotaries = list(dict.fromkeys(filter(None, used)))
        self.head = _head(spec, precision.head) if shard.is_last_layer() else None

    @property
    def graph_parts(self) -> list[Part]:
        """The parts that ONNX Runtime loads. The embedding stays on disk."""
        return [*self.layers.values(), *([self.head] if self.head else [])]


def _layer(spec: DecoderSpec, index: int, matrix_format: Format) -> Part:
    part, names, hidden = Part(f"layer{index}", matrix_format), spec.names, spec.hidden_size
    part.add_floats("attention_norm", names.attention_norm, hidden)
    part.add_matrix("qkv", names.qkv[0], spec.qkv_size, hidden)
    part.add_matrix("attention_out", names.attention_out, hidden, spec.attention.query_size)
    part.add_floats("mlp_norm", names.mlp_norm, hidden)
    experts = spec.mlp.experts.count if spec.mlp.experts else 0
    for suffix in [f".{expert}" for expert in range(experts)] or [""]:
        part.add_matrix(f"mlp_in{suffix}", names.mlp_in[0], spec.mlp_in_size, hidden)
        part.add_matrix(f"mlp_out{suffix}", names.mlp_out, hidden, spec.mlp.size)
    part.add_floats("router", names.router, experts, hidden)
    for name in ("query_norm", "key_norm"):
        part.add_floats(name, getattr(names, name), spec.attention.head_dim)
    for name in ("attention_post_norm", "mlp_post_norm"):
        part.add_floats(name, getattr(names, name), hidden)
    return part


def _head(spec: DecoderSpec, matrix_format: Format) -> Part:
    part = Part("head", matrix_format)
    part.add_floats("final_norm", spec.names.final_norm, spec.hidden_size)
    part.add_matrix("head", spec.names.head, spec.vocab_size, spec.hidden_size)
    return part
