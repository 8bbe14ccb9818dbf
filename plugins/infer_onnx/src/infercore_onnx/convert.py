"""Converts a checkpoint's weights, a layer at a time."""

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

import numpy as np

from infercore.contract import Array
from infercore.engine import Store
from infercore.models import Affine, DecoderWeights, level_outliers, quantize
from infercore_onnx.layout import Layout, Part
from infercore_onnx.precision import FLOAT_BITS

logger = logging.getLogger("infercore.onnx")

_ROWS_AT_ONCE = 4096  # so that a large table is never in memory twice


def convert(weights: DecoderWeights, layout: Layout, store: Store) -> None:
    """Write whichever of the layout's files the store lacks."""
    layers: dict[Part, int | None] = dict.fromkeys(layout.graph_parts)
    layers |= {part: index for index, part in layout.layers.items()}
    missing = [part for part in layers if not store.has(part.file_name, part.size)]
    for part in missing:
        tensors = _read(weights, part, layers[part])
        first = next(tensors)  # it may have to be downloaded, which should not hold the store's lock
        if part is missing[0]:
            logger.info("Converting the weights, once, into %s", store.folder)
        store.ensure(part.file_name, partial(_write, part, chain([first], tensors)), part.size)


def _read(weights: DecoderWeights, part: Part, layer: int | None) -> Iterator[tuple[str, Affine]]:
    """One at a time, since a layer of experts may be gigabytes."""
    for name in (tensor.removesuffix(".weight") for tensor in part.tensors if tensor.endswith(".weight")):
        stem, _, expert = name.partition(".")
        yield name, weights.read(stem, layer, int(expert) if expert else None)


def _write(part: Part, weights: Iterable[tuple[str, Affine]], file: BinaryIO) -> None:
    def put(name: str, values: Array) -> None:
        tensor = part.tensors[name]
        file.seek(tensor.offset)
        for start in range(0, len(values), _ROWS_AT_ONCE):
            file.write(np.ascontiguousarray(values[start : start + _ROWS_AT_ONCE], tensor.dtype).data)

    shift = None
    for name, affine in weights:
        if name == "final_norm" and part.format.bits != FLOAT_BITS:  # it comes before the head
            affine, shift = level_outliers(affine)
        if name in part.matrices and part.format.bits != FLOAT_BITS:
            matrix = quantize(affine.weight, part.format.bits, part.format.block_size, shift)
            put(f"{name}.weight", matrix.codes)
            put(f"{name}.scales", matrix.scales)
            if matrix.zero_points is not None:
                put(f"{name}.zero_points", matrix.zero_points)
        else:
            put(f"{name}.weight", affine.weight)
        if affine.bias is not None:
            put(f"{name}.bias", affine.bias)
