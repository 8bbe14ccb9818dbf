"""Reads tensors one at a time from single or indexed safetensors files."""

import importlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from io import FileIO
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from infercore.contract import Array, ModelError
from infercore.models.blocks import BlockFormat, BlockMatrix
from infercore.models.headers import Entry, read_header
from infercore.models.source import WEIGHTS, WEIGHTS_INDEX, Source, is_inside, read_json, refuse_lfs_pointer

FLOAT_TYPES = ("F32", "F16", "BF16", "F64")

_TYPES = {"F32": "<f4", "F16": "<f2", "F64": "<f8", "U8": "u1", "U32": "<u4", "I32": "<i4", "I64": "<i8"}
_ADDED_TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_BYTES = BlockFormat("U8", 1, 1, np.asarray)
_BLOCK_BYTES = 2**16  # small enough to stay in the CPU's cache


@dataclass(frozen=True)
class Tensor:
    """A stored tensor, or a part of one, unread. It is read from `file` if that is open."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    start: int
    file: FileIO | None = None
    is_transposed: bool = False

    def of_expert(self, index: int) -> "Tensor":
        if index >= next(iter(self.shape), 0):
            raise ModelError(f"The tensor {self.name} has fewer experts than config.json implies.")
        size = math.prod(self.shape[1:]) * self._type.itemsize
        return replace(self, shape=self.shape[1:], start=self.start + index * size)

    def reshaped(self, shape: tuple[int, ...]) -> "Tensor":
        return replace(self, shape=shape)

    def transposed(self) -> "Tensor":
        return replace(self, shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def take(self, rows: Array | None = None) -> Array:
        """Return a contiguous copy of it, or of some of its rows, in the dtype that it was stored in."""
        dtype, shape = self._type, self.shape if rows is None else (len(rows), *self.shape[1:])
        if not math.prod(shape):
            return np.empty(shape, dtype)
        if self.is_transposed:
            return self._columns(np.arange(shape[0]) if rows is None else rows)
        size = math.prod(shape if rows is None else shape[1:]) * dtype.itemsize
        matrix = BlockMatrix(_BYTES, size, np.arange(1) if rows is None else rows, lambda: (self.path, self.start))
        return matrix.read(self.file, self.start).view(dtype).reshape(shape)

    def _columns(self, columns: Array) -> Array:
        """Mapped, since to read them would be to read it all. Pages that stayed so would count as this process's."""
        try:
            stored = np.memmap(self.file or self.path, self._type, "r", self.start, self.shape[::-1])
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read {self.path}: {error}.") from None
        near = np.array(stored[:, (low := columns.min()) : columns.max() + 1])
        return np.ascontiguousarray(near.T[columns - low])

    @property
    def _type(self) -> np.dtype[Any]:
        if self.dtype in _ADDED_TYPES:  # the module teaches numpy their names, and is too slow to import at every start
            importlib.import_module("ml_dtypes")
            return np.dtype(_ADDED_TYPES[self.dtype])
        if self.dtype not in _TYPES:
            raise ModelError(f"The tensor {self.name} is {self.dtype}, which infercore does not read.")
        return np.dtype(_TYPES[self.dtype])


class TensorReader:
    """A file is fetched when a tensor in it is first read, so a shard downloads only its own files.

    `remote_header` gives the header of a file that is not on this machine. Each header is parsed once.
    """

    def __init__(self, source: Source, remote_header: Callable[[str], Mapping[str, Entry]] | None = None) -> None:
        self._source, self._remote_header = source, remote_header
        self._headers: dict[tuple[Path, int, int], Mapping[str, Entry]] = {}
        self._peeked: dict[str, Mapping[str, Entry]] = {}
        self._is_unreachable = False  # once the Hub has failed, each further question would wait as long

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def is_listed(self) -> bool:
        """Whether the tensors' names can be had. A node has none until it is given a shard."""
        try:
            return ("_files" in vars(self) or not self._is_unreachable) and bool(self._files)
        except ModelError:
            self._is_unreachable = self._remote_header is not None
            return False

    def tensor(self, name: str) -> Tensor:
        path, entry = self._entry(name)
        return Tensor(name, entry.dtype, entry.shape, path, entry.start)

    def peek(self, name: str) -> Tensor | None:
        """Describe a tensor without fetching its file, if that can be done."""
        if (file := self._files.get(name)) is None:
            return None
        path = self._source.folder / file
        if file not in self._peeked:
            if path.is_file():
                with suppress(ModelError):  # a damaged file fails the stage that reads it
                    self._peeked[file] = self._header(path)
            elif self._remote_header and not self._is_unreachable:
                try:
                    self._peeked[file] = self._remote_header(file)
                except ModelError:
                    self._is_unreachable = True
        entry = self._peeked.get(file, {}).get(name)
        return None if entry is None else Tensor(name, entry.dtype, entry.shape, path, entry.start)

    def read(self, name: str, *, index: int | None = None) -> Array:
        """Return a copy of a tensor of floats, or of one `index` of its first dimension, in its own dtype."""
        if (tensor := self.tensor(name)).dtype not in FLOAT_TYPES:
            raise ModelError(f"The tensor {name} is {tensor.dtype}. infercore reads {', '.join(FLOAT_TYPES)}.")
        return (tensor if index is None else tensor.of_expert(index)).take()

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
        if (entry := self._header(path).get(name)) is None:
            raise ModelError(f"{path} has no tensor {name}, though the checkpoint's index says so.")
        return path, entry

    def _header(self, path: Path) -> Mapping[str, Entry]:
        try:
            if (key := (path, (status := path.stat()).st_size, status.st_mtime_ns)) not in self._headers:
                names_in(path)  # the library checks each tensor's size against its shape, and against the file
                self._headers[key] = read_header(path)[1]
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error}.") from None
        return self._headers[key]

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
    if renamed := [other for other in present if other.split(".")[-2:] == name.split(".")[-2:]]:
        has_namesakes = any(re.sub(r"\d+", "", other) == re.sub(r"\d+", "", name) for other in renamed)
        layout = f"They have {renamed[0]}, in a layout that infercore does not read. Use the model as it was published."
        return "A file of weights may be missing." if has_namesakes else layout
    return "If the LM head is tied, set tie_word_embeddings to true." if name.endswith("lm_head.weight") else ""


def names_in(path: Path) -> list[str]:
    try:
        with safe_open(path, framework="numpy") as file:
            return list(file.keys())
    except SafetensorError as error:
        refuse_lfs_pointer(path)
        raise ModelError(f"{path} is truncated or damaged ({error}). Delete it and fetch it again.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None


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
