"""A checkpoint's weights in one layout, whatever the family."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from io import FileIO

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.blocks import BlockMatrix, row_indexes, rows_by_part
from infercore.models.encodings import Encoding, Float8, Floats, MlxAffine, Mxfp4
from infercore.models.integer_encodings import Awq, CompressedIntegers, Gptq
from infercore.models.mixers import AttentionSpec, LatentAttentionSpec
from infercore.models.names import LARGE, OF_A_LAYER, OF_EACH_EXPERT, Stored
from infercore.models.packed import PackedMatrix
from infercore.models.schemes import Scheme
from infercore.models.spec import DecoderSpec
from infercore.models.tables import FileTable, Table
from infercore.models.tensors import Tensor, TensorReader


@dataclass(frozen=True)
class Affine:
    """A matrix `[out, in]` or a norm's gain `[out]`, with its bias `[out]`. Both keep the checkpoint's dtype.

    A matrix that is stored quantised, and a gain that is stored with an offset, come as float32.
    """

    weight: Array
    bias: Array | None = None


class DecoderWeights:
    """Each call reads from disk and keeps nothing, and checks the shape against the spec."""

    def __init__(self, spec: DecoderSpec, reader: TensorReader, scheme: Scheme | None = None) -> None:
        self._spec, self._reader, self._scheme = spec, reader, scheme or Scheme()

    def shape(self, name: str, layer: int | None = None) -> tuple[int, ...]:
        """The shape of one of `WeightNames` or `LayerNames`, with no reading. Unlike layers need their index."""
        spec, hidden = self._spec, self._spec.hidden_size
        if name in OF_A_LAYER:
            return spec.layers[layer or 0].shapes[name]
        table = spec.vocab_size, hidden
        ends = {"embedding": table, "positions": (spec.context_length, hidden), "final_norm": (hidden,), "head": table}
        if name == "layer_embedding":
            return spec.vocab_size, sum(each.input_size for each in spec.layers)
        return (spec.token_types, hidden) if name == "token_types" else ends[name]

    def read(self, name: str, layer: int | None = None, expert: int | None = None) -> Affine:
        """Read one of `WeightNames` or `LayerNames`. Those that each layer or expert has need its index."""
        parts, shape = self._parts(name, layer, expert), self.shape(name, layer)
        if len(shape) == 2:
            counts = zip(parts, self._rows_of(name, layer, parts), strict=True)
            weights = [self._matrix_floats(part, (rows, shape[1]), expert) for part, rows in counts]
        else:
            weights = [adjusted(self._vector(part, part.suffix, expert), part) for part in parts]
        return Affine(_stack(parts, weights, shape), self.bias(name, layer, expert))

    def read_rows(self, name: str, layer: int | None, expert: int | None, rows: Array) -> Array:
        """Read only these ascending rows of a matrix, which has no `transposed_heads`."""
        readers = self._row_readers(name, layer, expert)
        wanted = rows_by_part(rows, (height for height, _ in readers))
        pieces = [read(own) for (_, read), own in zip(readers, wanted, strict=True) if len(own)]
        return np.concatenate(pieces, dtype=np.float32) if pieces[1:] else pieces[0]

    def table(self, name: str) -> Table:
        """Open `embedding` or `layer_embedding` where it lies, to read rows as they are needed."""
        (part,), (rows, columns) = self._parts(name, None, None), self.shape(name)
        with ExitStack() as opened:
            tensors = self._tensors_of(part)
            files = {path: opened.enter_context(FileIO(path)) for path in {each.path for each in tensors.values()}}
            tensors = {role: replace(each, file=files[each.path]) for role, each in tensors.items()}
            table = FileTable(files.values(), rows, self._encoded(tensors, part, (rows, columns), None).floats)
            opened.pop_all()
        return table

    def read_packed(
        self, name: str, layer: int | None = None, expert: int | None = None
    ) -> tuple[list[PackedMatrix], Array | None] | None:
        """Read a matrix that is in MLX's affine format, as it is: its parts from top to bottom, and its bias."""
        parts, columns, matrices = self._parts(name, layer, expert), self.shape(name, layer)[-1], []
        for part, rows in zip(parts, self._rows_of(name, layer, parts), strict=True):
            if part.transposed_heads or "offsets" not in self._spec.names.stored(part, self._reader):
                return None
            if not isinstance(encoding := self._encoding(part, (rows, columns), expert), MlxAffine):
                return None
            matrices.append(encoding.packed(row_indexes(part.order or rows)))
        return matrices, self.bias(name, layer, expert)

    def blocks(self, name: str, layer: int | None = None, expert: int | None = None) -> list[BlockMatrix]:
        """Return a matrix's parts from top to bottom, unread, each in its block format, which may be of floats.

        There are none in safetensors without `Checkpoint.block_formats`.
        """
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
        parts = [part for part in self._parts(name, layer, expert) if part.bias]
        biases = [self._vector(part, part.bias_suffix, expert) for part in parts]
        return _stack(parts, biases, self.shape(name, layer)[:1]) if biases else None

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

    def _row_readers(
        self, name: str, layer: int | None, expert: int | None
    ) -> list[tuple[int, Callable[[Array], Array]]]:
        """Return each part's height, and what reads some of its rows."""
        if matrices := self.blocks(name, layer, expert):
            return [(len(each), partial(_floats_at, each)) for each in matrices]
        parts, columns = self._parts(name, layer, expert), self.shape(name, layer)[1]

        def read(part: Stored, height: int, rows: Array) -> Array:
            stored = self._encoding(part, (height, columns), expert)
            return adjusted(stored.floats(row_indexes(part.order or height)[rows]), part)

        heights = self._rows_of(name, layer, parts)
        return [(height, partial(read, part, height)) for part, height in zip(parts, heights, strict=True)]

    def _parts(self, name: str, layer: int | None, expert: int | None) -> list[Stored]:
        names = self._spec.layers[layer or 0].names if name in OF_A_LAYER else self._spec.names
        return [self._chosen(part, layer, expert) for part in names.parts(name)]

    def _chosen(self, part: Stored, layer: int | None, expert: int | None) -> Stored:
        return self._spec.names.chosen(part, layer, expert, self._reader)

    def _shares(self, name: str, layer: int | None, parts: int) -> list[int] | None:
        """Return the rows of each part, where the number of parts says what each is."""
        mixer, rows = self._spec.layers[layer or 0].mixer, self.shape(name, layer)[0]
        if name != "qkv":
            return [rows // 2] * 2 if parts == 2 else None
        if parts == 3 and isinstance(mixer, AttentionSpec):
            return [mixer.query_size, mixer.kv_size, mixer.kv_size]
        if parts == 2 and isinstance(mixer, LatentAttentionSpec):
            return [rows - mixer.key_size, mixer.key_size]
        return None

    def _rows_of(self, name: str, layer: int | None, parts: list[Stored]) -> list[int]:
        if len(parts) == 1:
            return [self.shape(name, layer)[0]]
        return self._shares(name, layer, len(parts)) or [self._own_rows(part) for part in parts]

    def _own_rows(self, part: Stored) -> int:
        """A plugin's family may divide a matrix in a way of its own."""
        tensor, *_ = self._tensors_of(part).values()
        return len(part.order) if part.order else (0, *tensor.shape)[-1 if part.transposed else -2]

    def _matrix_floats(self, part: Stored, shape: tuple[int, int], expert: int | None) -> Array:
        if heads := part.transposed_heads:
            shape = heads * shape[1], shape[0] // heads
        return adjusted(self._encoding(part, shape, expert).floats(row_indexes(part.order or shape[0])), part)

    def _encoding(self, part: Stored, shape: tuple[int, int], expert: int | None) -> Encoding:
        return self._encoded(self._tensors_of(part), part, shape, expert)

    def _tensors_of(self, part: Stored) -> dict[str, Tensor]:
        return {role: self._reader.tensor(name) for role, name in self._spec.names.stored(part, self._reader).items()}

    def _encoded(
        self, tensors: Mapping[str, Tensor], part: Stored, shape: tuple[int, int], expert: int | None
    ) -> Encoding:
        """`shape` is of the rows that `part` takes."""
        kind, scheme = _encoding_of(tensors, self._scheme), self._scheme
        if part.stacked:  # one scale may serve the whole stack
            tensors = {role: each.of_expert(expert or 0) if each.shape else each for role, each in tensors.items()}
        if part.by_head:
            tensors = {role: _flattened(each) for role, each in tensors.items()}
        if part.transposed and kind in (Floats, Float8):  # the others have a layout of their own
            tensors = {role: each.transposed() if len(each.shape) == 2 else each for role, each in tensors.items()}
            scheme = replace(scheme, spans=scheme.spans[::-1]) if kind is Float8 else scheme
        return kind(tensors, (part.rows or len(part.order) if part.order else shape[0], shape[1]), scheme)

    def _vector(self, part: Stored, suffix: str, expert: int | None) -> Array:
        name = self._spec.names.as_stored(part.name + suffix, self._reader)
        tensor = self._reader.read(name, index=expert if part.stacked else None)
        if part.order is None:
            return tensor
        if tensor.shape[:1] != (rows := part.rows or len(part.order),):
            raise ModelError(f"The shape of {name} is {tensor.shape}, but config.json implies {rows} rows.")
        return tensor[list(part.order)]


def adjusted(weight: Array, part: Stored) -> Array:
    """Apply to rows that are in order whatever else `part` says of them."""
    if part.offset or part.factor != 1:
        weight = weight.astype(np.float32) * np.float32(part.factor) + part.offset
    if heads := part.transposed_heads:
        weight = weight.reshape(heads, len(weight) // heads, -1).swapaxes(1, 2).reshape(-1, len(weight) // heads)
    return weight


def _floats_at(matrix: BlockMatrix, rows: Array) -> Array:
    return matrix[rows].floats()


def _encoding_of(tensors: Mapping[str, Tensor], scheme: Scheme) -> type[Encoding]:
    if "qweight" in tensors:
        if scheme.method not in ("awq", "gptq"):
            raise ModelError(
                f"config.json needs a quantization_config that says how to read {tensors['qweight'].name}."
            )
        return Awq if scheme.method == "awq" else Gptq
    if "weight" not in tensors:
        return Mxfp4 if "blocks" in tensors else CompressedIntegers
    if tensors["weight"].dtype == "U32":
        return Mxfp4 if "scales" in tensors and tensors["scales"].dtype == "U8" else MlxAffine
    return Float8 if tensors["weight"].dtype.startswith("F8") else Floats


def _flattened(tensor: Tensor) -> Tensor:
    return tensor.reshaped((tensor.shape[0] * tensor.shape[1], *tensor.shape[2:])) if tensor.shape[2:] else tensor


def _stack(parts: list[Stored], tensors: list[Array], shape: tuple[int, ...]) -> Array:
    shapes = [tensor.shape for tensor in tensors]
    if any(not part or part[1:] != shape[1:] for part in shapes) or sum(part[0] for part in shapes) != shape[0]:
        names, found = " + ".join(part.name for part in parts), " + ".join(map(str, shapes))
        raise ModelError(f"The shape of {names} is {found}, but config.json implies {shape}.")
    return np.concatenate(tensors) if tensors[1:] else tensors[0]
