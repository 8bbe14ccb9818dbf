"""Which tensors each converted file holds, and where. All of it follows from the spec, so a file has no header."""

import math
from dataclasses import dataclass

import numpy as np

from infercore import Shard
from infercore.contract import Array
from infercore.models import DecoderSpec, LatentAttentionSpec, LayerSpec, Stored
from infercore_onnx.precision import FLOAT_BITS, Format, Precision

FORMAT_VERSION = 1
"""Names the cache's folder. Raise it when the bytes of any file would change."""

FLOAT_MATRICES = ("key_up", "value_up")
"""Each head has its own, and the integer kernel takes one matrix at a time. So they stay float32."""

_ALIGNMENT = 64
# A released file keeps its offsets, so further names go at the end.
_FLOATS = (
    *("router", "query_norm", "key_norm", "attention_post_norm", "mlp_post_norm", "sinks", "choice_bias"),
    *("expert_scales", "shared_gate", "router_norm", "experts_norm", "experts_post_norm", "shared_post_norm"),
    *("input_norm", "input_post_norm", "layer_scale"),
)
_FURTHER_MATRICES = ("query_up", "shared_in", "shared_out", "input_projection", "input_gate", "input_out")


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

    def has(self, name: str) -> bool:
        return f"{name}.weight" in self.tensors

    def add_floats(self, name: str, stored: Stored | None, *shape: int) -> None:
        """Add a weight that is never quantised, if the model has it."""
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
    """The files that one shard needs. No file depends on the split, so another split reuses them.

    Attributes:
        cache_shapes: For each cache, as `KVCache` takes them.
        caches: Which of those each layer uses. Several use each of the `shared_caches`.
    """

    def __init__(self, spec: DecoderSpec, shard: Shard, precision: Precision) -> None:
        self.layers = {index: _layer(spec.layers[index], index, precision.layers) for index in shard.layers}
        self.head = _head(spec, precision.head) if shard.is_last_layer() else None
        self.cache_shapes: list[tuple[int, int, int]] = []
        self.caches: dict[int, int] = {}
        self.shared_caches: set[int] = set()
        rotaries, scalings = [], []
        for index in () if spec.is_encoder else shard.layers:
            self.caches[index] = len(self.cache_shapes)
            if isinstance(mixer := spec.layers[index].mixer, LatentAttentionSpec):
                self.cache_shapes.append((1, 1, mixer.key_size))
            else:
                mixer = spec.attention_of(index)
                scalings.append(mixer.query_scaling)
                if mixer.kv_source is None:
                    self.cache_shapes.append((2, mixer.kv_heads, mixer.head_dim))
                else:
                    self.caches[index] = self.caches[mixer.kv_source]
                    self.shared_caches.add(self.caches[index])
            rotaries.append(mixer.rotary)
        self.rotaries = list(dict.fromkeys(filter(None, rotaries)))
        self.query_scalings = list(dict.fromkeys(filter(None, scalings)))

    def tables(self, length: int) -> dict[str, Array]:
        """The graph's inputs that have a row for each position up to `length`."""
        tables = {f"factors{index}": scaling.table(length) for index, scaling in enumerate(self.query_scalings)}
        for index, rotary in enumerate(self.rotaries):
            tables[f"cos{index}"], tables[f"sin{index}"] = rotary.tables(length)
        return tables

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
    for name in _FLOATS:
        if names.parts(name):
            part.add_floats(name, getattr(names, name), *shapes[name])
    for name in filter(names.parts, _FURTHER_MATRICES):
        part.add_matrix(name, names.parts(name)[0], *shapes[name])
    if isinstance(mixer := layer.mixer, LatentAttentionSpec):
        for name in FLOAT_MATRICES:
            part.add_floats(name, getattr(names, name), mixer.heads, shapes[name][0] // mixer.heads, shapes[name][1])
    return part


def _head(spec: DecoderSpec, matrix_format: Format) -> Part:
    part = Part("norm", Format(FLOAT_BITS)) if spec.pools else Part("head", matrix_format)
    part.add_floats("final_norm", spec.names.final_norm, spec.hidden_size)
    if not spec.pools:
        part.add_matrix("head", spec.names.head, spec.vocab_size, spec.hidden_size)
    return part
