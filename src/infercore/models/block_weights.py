"""The weights of a checkpoint in a plugin's format, where every tensor is in a block format."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.blocks import BlockFormat, BlockMatrix, row_indexes
from infercore.models.names import OF_A_LAYER, OF_EACH_EXPERT, Stored
from infercore.models.spec import DecoderSpec
from infercore.models.tables import Table, block_table
from infercore.models.tensors import TensorReader
from infercore.models.weights import Affine, DecoderWeights, adjusted


class BlockWeights(DecoderWeights):
    """`tensors` has each one's format and shape, and `locate` finds its bytes. Shapes are checked here, once.

    A weight's rows may be stored with fewer dimensions than it has, and one row as a vector.
    """

    def __init__(
        self,
        spec: DecoderSpec,
        reader: TensorReader,
        tensors: Mapping[str, tuple[BlockFormat, tuple[int, ...]]],
        locate: Callable[[str], tuple[Path, int]],
    ) -> None:
        super().__init__(spec, reader)
        self._tensors, self._locate = tensors, locate
        for name in filter(spec.names.parts, ("embedding", "positions", "layer_embedding", "final_norm", "head")):
            self._check(name, None, ())
        for index, layer in enumerate(spec.layers):
            for name in filter(layer.names.parts, OF_A_LAYER):
                experts = layer.ffn.experts if name in OF_EACH_EXPERT else None
                self._check(name, index, (experts.count,) if experts else ())

    def blocks(self, name: str, layer: int | None = None, expert: int | None = None) -> list[BlockMatrix]:
        is_transposed = any(part.transposed_heads for part in self._parts(name, layer, expert))
        return [] if is_transposed else self._matrices(name, layer, expert)  # its blocks run the wrong way

    def read(self, name: str, layer: int | None = None, expert: int | None = None) -> Affine:
        weights = []
        for part, matrix in zip(self._parts(name, layer, expert), self._matrices(name, layer, expert), strict=True):
            weight = part.convert(matrix.floats()) if part.convert else matrix.floats()
            weights.append(adjusted(weight, part))
        whole = np.concatenate(weights, dtype=np.float32) if len(weights) > 1 else weights[0]
        return Affine(whole.reshape(self.shape(name, layer)), self.bias(name, layer, expert))

    def table(self, name: str) -> Table:
        return block_table(self.blocks(name)[0])

    def read_packed(self, name: str, layer: int | None = None, expert: int | None = None) -> None:
        return None

    def bias(self, name: str, layer: int | None = None, expert: int | None = None) -> Array | None:
        biases = [self._rows(part, ".bias", 1, expert) for part in self._parts(name, layer, expert) if part.bias]
        return np.concatenate([each.floats().ravel() for each in biases], dtype=np.float32) if biases else None

    def _matrices(self, name: str, layer: int | None, expert: int | None) -> list[BlockMatrix]:
        parts = self._parts(name, layer, expert)
        return [self._rows(part, part.suffix, self._stored_shape(name, layer, part)[1], expert) for part in parts]

    def _stored_shape(self, name: str, layer: int | None, part: Stored) -> tuple[int, int]:
        rows, *rest = self.shape(name, layer)
        heads, columns = part.transposed_heads, math.prod(rest)
        return (heads * columns, rows // heads) if heads else (rows, columns)

    def _rows(self, part: Stored, suffix: str, columns: int, expert: int | None) -> BlockMatrix:
        block_format, shape = self._tensors[tensor := part.name + suffix]
        count = math.prod(shape[expert is not None :]) // columns
        before = (expert or 0) * count * columns // block_format.size * block_format.block_bytes
        rows = row_indexes(part.order or count)
        return BlockMatrix(block_format, columns, rows, partial(self._place, tensor, before))

    def _place(self, tensor: str, before: int) -> tuple[Path, int]:
        path, start = self._locate(tensor)
        return path, start + before

    def _check(self, name: str, layer: int | None, stack: tuple[int, ...]) -> None:
        parts = self._parts(name, layer, 0)
        wanted = self._stored_shape(name, layer, parts[0])
        columns, counts = wanted[1], []
        for part in parts:
            if part.transposed:
                raise ModelError(f"{part.name} is stored transposed, which a checkpoint format's tensors cannot be.")
            stored = self._count(part.name + part.suffix, stack, columns)
            expected = stored if part.order is None else part.rows or len(part.order)
            if stored != expected or (part.bias and self._count(f"{part.name}.bias", stack, 1) != stored):
                raise ModelError(
                    f"The tensor {part.name}, or its bias, does not have the {expected} rows that it needs."
                )
            counts.append(stored if part.order is None else len(part.order))
        implied = self._shares(name, layer, len(parts))
        if sum(counts) != wanted[0] or (implied and counts != implied):
            names = " + ".join(part.name + part.suffix for part in parts)
            found, needed = (" + ".join(map(str, each)) for each in (counts, implied or wanted[:1]))
            raise ModelError(f"{names} has {found} rows, but the model's config implies {needed}.")

    def _count(self, tensor: str, stack: tuple[int, ...], columns: int) -> int:
        """Return how many rows of this length a tensor has, for each expert of any `stack`."""
        if tensor not in self._tensors:
            raise ModelError(f"The weights have no tensor {tensor}, which the model's config implies.")
        block_format, shape = self._tensors[tensor]
        front, own = shape[: len(stack)], shape[len(stack) :]
        if front == stack and own and columns % block_format.size == 0:
            if math.prod(own[1:]) == columns:
                return own[0]
            if own == (columns,):
                return 1
        raise ModelError(
            f"The tensor {tensor} is {block_format.name} of the shape {shape}, "
            f"but the model's config implies {' x '.join(map(str, (*stack, 'N', columns)))}."
        )
