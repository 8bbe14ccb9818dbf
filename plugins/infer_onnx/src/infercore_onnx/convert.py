"""Converts a checkpoint's weights, a layer at a time."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import BinaryIO

import numpy as np

from infercore.contract import Array
from infercore.models import Affine, DecoderWeights, quantize
from infercore_onnx.layout import Layout, Part
from infercore_onnx.precision import FLOAT_BITS
from infercore_onnx.store import Store

logger = logging.getLogger("infercore.onnx")

_ROWS_AT_ONCE = 4096  # so that a large table is never in memory twice


def convert(weights: DecoderWeights, layout: Layout, store: Store) -> None:
    """Write whichever of the layout's files the store lacks."""
    readers: dict[Part, Callable[[], Mapping[str, Affine]]] = {}
    for name, part in layout.tables.items():
        readers[part] = partial(_read_table, weights, name)
    for index, part in layout.layers.items():
        readers[part] = partial(weights.layer, index)
    if layout.head is not None:
        readers[layout.head] = weights.head
    missing = [part for part in readers if not store.has(part.file_name, part.size)]
    for part in missing:
        tensors = readers[part]()
        if part is missing[0]:  # only now, since the first read may have had to download the weights
            logger.info("Converting the weights, once, into %s", store.folder)
        store.ensure(part.file_name, partial(_write, part, tensors), part.size)


def _read_table(weights: DecoderWeights, name: str) -> dict[str, Affine]:
    table = weights.embedding() if name == "embedding" else weights.positions()
    assert table is not None  # the layout has a table only if the spec does
    return {name: Affine(table)}


def _level_outliers(norm: Affine) -> tuple[Affine, Array]:
    """Return the norm with its largest gains lowered, and the factors for the head's columns that undo that.

    The kernels round their inputs to 8 bits too, so one huge channel drowns the rest of its block. GPT-2 has
    such channels, and without this its head would make three times the error of all its layers.
    """
    gain = norm.weight.astype(np.float32)
    shift = np.maximum(np.abs(gain) / (np.median(np.abs(gain)) or np.inf), 1) ** 0.75
    return Affine(gain / shift, None if norm.bias is None else norm.bias / shift), shift


def _write(part: Part, weights: Mapping[str, Affine], file: BinaryIO) -> None:
    def put(name: str, values: Array) -> None:
        tensor = part.tensors[name]
        file.seek(tensor.offset)
        for start in range(0, len(values), _ROWS_AT_ONCE):
            file.write(np.ascontiguousarray(values[start : start + _ROWS_AT_ONCE], tensor.dtype).data)

    shift = None
    if "head" in weights and part.format.bits != FLOAT_BITS:
        norm, shift = _level_outliers(weights["final_norm"])
        weights = {**weights, "final_norm": norm}
    for name, affine in weights.items():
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
