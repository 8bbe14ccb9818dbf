"""The stored format of an entry: a header, the size of each array, and the arrays' bytes. All is little-endian.

The header has `MAGIC`, the version and the number of arrays as uint32, and a checksum as uint64. That is the XXH3-64 of
the file's name and of all that follows the header, so a file under another's name counts as damaged.
"""

import os
import struct
from collections.abc import Sequence
from io import BufferedIOBase

import numpy as np
from xxhash import xxh3_64

from infercore.contract import Array

MAGIC, VERSION = b"ICPREFIX", 1

_HEADER = struct.Struct("<8sIIQ")
_SIZE = np.dtype("<u8")


class UnusableFileError(Exception):
    """Its message says what is wrong with the file."""


def size_of(arrays: Sequence[Array]) -> int:
    return _HEADER.size + sum(_SIZE.itemsize + each.nbytes for each in arrays)


def write(file: BufferedIOBase, name: str, arrays: Sequence[Array]) -> None:
    body = [np.array([each.nbytes for each in arrays], _SIZE), *arrays]
    file.write(_HEADER.pack(MAGIC, VERSION, len(arrays), _checksum(name, body)))
    for each in body:
        file.write(each.data)


def read(file: BufferedIOBase, name: str) -> list[Array]:
    """Return the arrays as uint8. Whatever the header says, no more is allocated than the file's size."""
    header, rest = file.read(_HEADER.size), os.fstat(file.fileno()).st_size - _HEADER.size
    if len(header) < _HEADER.size or not header.startswith(MAGIC):
        raise UnusableFileError("its header is damaged")
    _, version, count, checksum = _HEADER.unpack(header)
    if version != VERSION:
        raise UnusableFileError(f"it has version {version} of the format, and this infercore reads version {VERSION}")
    table = _filled(file, min(count * _SIZE.itemsize, rest))
    if len(table) != count * _SIZE.itemsize or len(table) + sum(sizes := table.view(_SIZE).tolist()) != rest:
        raise UnusableFileError("its size is not what its header says")
    arrays = [_filled(file, size) for size in sizes]
    if _checksum(name, [table, *arrays]) != checksum:
        raise UnusableFileError("its checksum does not match")
    return arrays


def _filled(file: BufferedIOBase, size: int) -> Array:
    data = np.empty(size, np.uint8)
    return data[: file.readinto(data.data)]


def _checksum(name: str, arrays: Sequence[Array]) -> int:
    state = xxh3_64(name.encode())
    for each in arrays:
        state.update(each.data)
    return state.intdigest()
