"""Checksums of stored files. That of `FOLDER/NAME` is recorded in `FOLDER/checksums/NAME.v1`.

Version 1 is a line of hexadecimal: the XXH3-64 of the big-endian XXH3-64 of each 512 KiB of the file, so that threads
can share the work. The version is in the record's name, where damage cannot pass for a later one.
"""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Literal

import numpy as np
from xxhash import xxh3_64

from infercore.engine.machine import default_threads

logger = logging.getLogger(__name__)

RECORDS = "checksums"

_BLOCK_BYTES = 2**19  # it is hashed while it is still in the core's cache
_BLOCKS_FOR_A_THREAD = 8
_MOST_THREADS = 8  # which use all of the memory's bandwidth
_PAGE_BYTES = 4096


class Checker:
    """Says which stored files can be used. It reads each, and warns of any damage, only once unless it changes."""

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy
        self._known: dict[tuple[Path, int, int], bool] = {}

    def has(self, path: Path, size: int | None = None, into: memoryview | None = None) -> bool:
        """With `into`, which has `size` bytes, the file is read there too."""
        try:
            status = path.stat()
        except OSError:
            return False
        key, fits = (path, status.st_ino, status.st_ctime_ns), size in (None, status.st_size)
        if key not in self._known or (into is not None and self._known[key]):
            self._known[key] = verify(path, into if fits else None) != "damaged"
            if not self._known[key]:
                logger.warning("%s is damaged, so it will be %s.", path, self._remedy)
        return self._known[key] and fits


def verify(path: Path, into: memoryview | None = None) -> Literal["sound", "damaged", "unchecked"]:
    """A file that 0.1.0 wrote has no record, and never gets one: it may have been damaged since."""
    try:
        if (record := _record_of(path)).exists():
            return "sound" if record.read_bytes() == _checksum(path, into) else "damaged"
        with path.open("rb") as file:
            return "unchecked" if into is None or file.readinto(into) == len(into) else "damaged"
    except OSError:
        return "damaged"


def publish(finished: Path, path: Path) -> None:
    """Rename a file to `path`. Its record comes first, so that a kill in between leaves no file without one."""
    record, draft = _record_of(path), finished.with_name(f"checksum.{finished.name}")
    record.parent.mkdir(exist_ok=True)
    draft.write_bytes(_checksum(finished))
    draft.replace(record)
    finished.replace(path)


def _record_of(path: Path) -> Path:
    return path.parent / RECORDS / f"{path.name}.v1"


def _checksum(path: Path, into: memoryview | None = None) -> bytes:
    blocks = range(0, path.stat().st_size, _BLOCK_BYTES)
    count = max(min(len(blocks) // _BLOCKS_FOR_A_THREAD, _threads()), 1)
    own, *others = (blocks[len(blocks) * i // count : len(blocks) * (i + 1) // count] for i in range(count))
    with ThreadPoolExecutor(count) as pool:
        later = pool.map(partial(_digests, path, into), others)
        digests = b"".join([_digests(path, into, own), *later])
    return f"{xxh3_64(digests).hexdigest()}\n".encode()


def _digests(path: Path, into: memoryview | None, blocks: range) -> bytes:
    """The file is read and not mapped, since a mapped page that the disk cannot read would kill the process."""
    room = np.empty(_BLOCK_BYTES + _PAGE_BYTES, np.uint8)
    scratch = room[-room.ctypes.data % _PAGE_BYTES :].data  # unaligned, a read can take four times as long
    digests = []
    with path.open("rb") as file:
        file.seek(blocks.start)
        for start in blocks:
            block = (scratch if into is None else into[start:])[:_BLOCK_BYTES]
            (state := xxh3_64()).update(block[: file.readinto(block)])  # both release Python's lock
            digests.append(state.digest())
    return b"".join(digests)


@cache
def _threads() -> int:
    return min(default_threads(), _MOST_THREADS)
