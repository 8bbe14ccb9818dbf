"""Reads tensors one at a time from single or indexed safetensors files."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from infercore.contract import Array, ModelError
from infercore.models.source import WEIGHTS, WEIGHTS_INDEX, Source, read_json

_FLOATS = ("F32", "F16", "BF16", "F64")


class TensorReader:
    """A file is fetched when a tensor in it is first read, so a shard downloads only its own files."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def read(self, name: str, *, packed: bool = False, index: int | None = None) -> Array:
        """Return a copy of the tensor, or of one `index` of its first dimension, in the dtype that it was stored in."""
        if name not in self:
            raise ModelError(f"The weights in {self._source.folder} have no tensor {name}, which config.json implies.")
        with _opened(self._source.fetch(self._files[name])) as file:
            dtype = file.get_slice(name).get_dtype()
            if dtype not in _FLOATS and not (packed and dtype == "U32"):
                raise ModelError(f"The tensor {name} is {dtype}. infercore reads {', '.join(_FLOATS)}.")
            if dtype == "BF16":
                importlib.import_module("ml_dtypes")  # teaches numpy bfloat16; too slow to import at every start
            if index is not None and index >= next(iter(file.get_slice(name).get_shape()), 0):
                raise ModelError(f"The tensor {name} has fewer experts than config.json implies.")
            tensor: Array = file.get_tensor(name) if index is None else file.get_slice(name)[index]
            return tensor

    @cached_property
    def _files(self) -> Mapping[str, str]:
        if (files := read_index(self._source.folder)) is not None:
            return files
        with _opened(self._source.fetch(WEIGHTS)) as file:
            return dict.fromkeys(file.keys(), WEIGHTS)


def read_index(folder: Path) -> dict[str, str] | None:
    """Return the file of each tensor, or None if the checkpoint has them all in one."""
    index = folder / WEIGHTS_INDEX
    if (folder / WEIGHTS).is_file() or not index.is_file():
        return None
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(map(_is_weights_name, files.values())):
        raise ModelError(f"{index} needs a weight_map that names safetensors files in its own folder.")
    return files


def _is_weights_name(name: object) -> bool:
    return isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # Opened for each read: the pages of a file that stayed mapped would count as this process's memory.
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). Delete it and fetch it again.") from None
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None
