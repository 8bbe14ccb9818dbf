"""Reads tensors one at a time from single or indexed safetensors files."""

import importlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from infercore.contract import Array, ModelError
from infercore.models.blocks import FLOATS, BlockMatrix
from infercore.models.headers import Entry, read_header
from infercore.models.packed import ALTERNATIVE
from infercore.models.source import WEIGHTS, WEIGHTS_INDEX, Source, is_inside, read_json, refuse_lfs_pointer

_FLOATS = ("F32", "F16", "BF16", "F64")
_BLOCK_BYTES = 2**16  # small enough to stay in the CPU's cache


class TensorReader:
    """A file is fetched when a tensor in it is first read, so a shard downloads only its own files."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def read(self, name: str, *, packed: bool = False, index: int | None = None) -> Array:
        """Return a copy of the tensor, or of one `index` of its first dimension, in the dtype that it was stored in."""
        with _opened(self._fetch(name)) as file:
            dtype = file.get_slice(name).get_dtype()
            if dtype not in _FLOATS and not (packed and dtype == "U32"):
                raise ModelError(f"The tensor {name} is {dtype}. infercore reads {', '.join(_FLOATS)}.")
            if dtype == "BF16":
                importlib.import_module("ml_dtypes")  # teaches numpy bfloat16; too slow to import at every start
            if index is not None and index >= next(iter(file.get_slice(name).get_shape()), 0):
                raise ModelError(f"The tensor {name} has fewer experts than config.json implies.")
            tensor: Array = file.get_tensor(name) if index is None else file.get_slice(name)[index]
            return tensor

    def matrix(self, name: str, shape: tuple[int, ...]) -> BlockMatrix:
        """Return a matrix of floats, unread."""
        path, entry = self._entry(name)
        stored_as = next((each for each in FLOATS if each.name == entry.dtype), None)
        if stored_as is None or tuple(entry.shape) != shape:
            raise ModelError(f"{name} is {entry.dtype} of {entry.shape}, but config.json implies floats of {shape}.")
        return BlockMatrix(stored_as, shape[1], np.arange(shape[0]), lambda: (path, entry.start))

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two tensors have the same bytes. It holds a block at a time, and stops at a difference."""
        return all(ours == theirs for ours, theirs in zip_longest(self._blocks(first), self._blocks(second)))

    def locate(self, name: str) -> tuple[Path, int]:
        """Return a tensor's file, and where it begins there."""
        path, entry = self._entry(name)
        return path, entry.start

    def _fetch(self, name: str) -> Path:
        if name not in self:
            problem = f"The weights in {self._source.folder} have no tensor {name}, which config.json implies."
            raise ModelError(f"{problem} {why_absent(name, self._files)}".strip())
        return self._source.fetch(self._files[name])

    def _entry(self, name: str) -> tuple[Path, Entry]:
        path = self._fetch(name)
        if (entry := read_header(path)[1].get(name)) is None:
            raise ModelError(f"{path} has no tensor {name}, though the checkpoint's index says so.")
        return path, entry

    def _blocks(self, name: str) -> Iterator[bytes]:
        path, entry = self._entry(name)
        with path.open("rb") as file:
            file.seek(entry.start)
            left = entry.size
            while block := file.read(min(left, _BLOCK_BYTES)):
                left -= len(block)
                yield block

    @cached_property
    def _files(self) -> Mapping[str, str]:
        index = self._source.index()
        return dict.fromkeys(self._source.tensor_names(WEIGHTS), WEIGHTS) if index is None else index


def why_absent(name: str, present: Collection[str]) -> str:
    """Return the likely cause of a tensor's absence, if the names of the others show one."""
    if any(".switch_mlp." in other for other in present):
        return f"They have mlx-lm's stacked experts (switch_mlp), which infercore does not read. {ALTERNATIVE}"
    if renamed := [other for other in present if other.split(".")[-2:] == name.split(".")[-2:]]:
        has_namesakes = any(re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name) for other in renamed)
        layout = f"They have {renamed[0]}, in a layout that infercore does not read. Use the model as it was published."
        return "A file of weights may be missing." if has_namesakes else layout
    return "If the LM head is tied, set tie_word_embeddings to true." if name.endswith("lm_head.weight") else ""


def names_in(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.keys())


def read_index(folder: Path) -> dict[str, str] | None:
    """Return the file of each tensor, or None if the checkpoint has them all in one."""
    index = folder / WEIGHTS_INDEX
    return None if (folder / WEIGHTS).is_file() or not index.is_file() else read_weight_map(index)


def read_weight_map(index: Path) -> dict[str, str]:
    files = read_json(index).get("weight_map")
    is_text = isinstance(files, dict) and all(isinstance(name, str) for name in files.values())
    if not (files and is_text and all(is_inside(name, ".safetensors") for name in set(files.values()))):
        raise ModelError(f"{index} needs a weight_map that names safetensors files in its own folder.")
    return dict(files)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Opened for each read: the pages of a file that stayed mapped would count as this process's memory.
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, ValueError) as error:  # the second is numpy's, for a shape that no array can have
        refuse_lfs_pointer(path)
        raise ModelError(f"{path} is truncated or damaged ({error}). Delete it and fetch it again.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None
