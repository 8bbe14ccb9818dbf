"""A node's own copy of the tensors that it has needed. It is a checkpoint with a file for each tensor."""

import asyncio
import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from infercore.cluster.errors import NodeError
from infercore.cluster.weights.origins import Origin
from infercore.contract import ConfigError, ModelError
from infercore.engine.checksums import Checker, publish
from infercore.engine.sizes import format_size
from infercore.engine.store import folder_name
from infercore.models.headers import PREFIX_BYTES, Entry, header_length, parse_header
from infercore.models.source import CONFIG, SMALL_FILES, WEIGHTS, WEIGHTS_INDEX
from infercore.models.tensors import read_index

FORMAT_VERSION = 1
"""Names the folder. Raise it when the meaning of any file in it would change."""

_AT_ONCE_BYTES = 16 * 2**20
_MAX_SMALL_FILE_BYTES = 128 * 2**20
_ABANDONED_AFTER_S = 3600


class Mirror:
    """A file is whole or absent, even if the node is killed or several nodes share the folder.

    Each is written with a checksum, and one that no longer matches it is fetched again.
    The original's index and headers are kept in `original/`, so that a later start asks for nothing.
    """

    def __init__(self, cache_dir: Path, label: str, revision: str, config: bytes) -> None:
        name = folder_name(re.split(r"[/\\]", label)[-1])  # the head node may write paths either way
        self.folder = cache_dir / "weights" / f"v{FORMAT_VERSION}" / f"{name}-{revision}"
        self._original = self.folder / "original"
        self._headers: dict[str, dict[str, Entry]] = {}
        self._checker = Checker("fetched again")
        self._keep(self.folder / CONFIG, config)
        for path in self.folder.glob("**/*.partial"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                    path.unlink()

    async def open(self, small_files: Mapping[str, int], head: Origin, origin: Origin) -> Mapping[str, str]:
        """Get all but the tensors, and return the original's file for each tensor."""
        for name in SMALL_FILES:
            path = (self._original if name == WEIGHTS_INDEX else self.folder) / name
            if name in small_files and not self._checker.has(path, small_files[name]):
                if small_files[name] > _MAX_SMALL_FILE_BYTES:
                    raise NodeError(f"{name} is larger than the limit of {format_size(_MAX_SMALL_FILE_BYTES)}.")
                self._keep(path, await head.read(name, 0, small_files[name]))
        files = read_index(self._original) or dict.fromkeys(await self._header(WEIGHTS, origin), WEIGHTS)
        index = {"weight_map": {tensor: self._path(tensor).name for tensor in files}}
        self._keep(self.folder / WEIGHTS_INDEX, json.dumps(index).encode())
        return files

    async def fetch(
        self, files: Mapping[str, str], origin: Origin, tell: Callable[[int, int], None], *, verify: bool = True
    ) -> bool:
        """Get whichever of these tensors is missing, `tell` the bytes so far and in all, and return whether any was.

        Without `verify`, a damaged one is left for `check` to find.
        """
        entries = {}
        for tensor, file in files.items():
            if (entry := (await self._header(file, origin)).get(tensor)) is None:
                raise ModelError(f"{file} has no tensor {tensor}, though the checkpoint's index says so.")
            entries[tensor] = entry
        missing = await asyncio.to_thread(self._missing, entries, verify)
        done, total = 0, sum(entry.size for entry in missing.values())
        if total > (free := shutil.disk_usage(self.folder).free):
            raise self._no_room(f"they need {format_size(total)}, and the disk has {format_size(free)}")
        for tensor, entry in missing.items():
            with self._writing(path := self._path(tensor)) as target:
                target.write(entry.header_alone(tensor))
                for offset in range(0, entry.size, _AT_ONCE_BYTES):
                    size = min(_AT_ONCE_BYTES, entry.size - offset)
                    await asyncio.to_thread(target.write, await origin.read(files[tensor], entry.start + offset, size))
                    tell(done := done + size, total)
                await asyncio.to_thread(_finish, target, path)  # so that a slow disk does not hold up a running stage
        return bool(missing)

    def check(self, path: Path) -> None:
        if not self._checker.has(path):
            raise ModelError(f"{path} is damaged.")

    async def _header(self, file: str, origin: Origin) -> dict[str, Entry]:
        path = self._original / f"{_digest(file)}.json"
        if file not in self._headers and self._checker.has(path):
            with suppress(ModelError):  # one with no checksum may be damaged too
                self._headers[file] = parse_header(file, path.read_bytes())
        if file not in self._headers:
            length = header_length(file, await origin.read(file, 0, PREFIX_BYTES))
            header = await origin.read(file, PREFIX_BYTES, length)
            self._headers[file] = parse_header(file, header)
            self._keep(path, header)
        return self._headers[file]

    def _missing(self, entries: Mapping[str, Entry], verify: bool) -> dict[str, Entry]:
        has = self._checker.has if verify else _has_size
        return {
            tensor: entry
            for tensor, entry in entries.items()
            if not has(self._path(tensor), len(entry.header_alone(tensor)) + entry.size)
        }

    def _path(self, tensor: str) -> Path:
        return self.folder / f"{_digest(tensor)}.safetensors"  # nothing that the head chose is part of a file's name

    def _keep(self, path: Path, content: bytes) -> None:
        if not (self._checker.has(path) and path.read_bytes() == content):
            with self._writing(path) as target:
                target.write(content)
                _finish(target, path)

    @contextmanager
    def _writing(self, path: Path) -> Iterator[BinaryIO]:
        partial = path.with_name(f"{secrets.token_hex(8)}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
        except OSError as error:
            raise self._no_room(error.strerror or str(error)) from error
        finally:
            with suppress(OSError):
                partial.unlink()

    def _no_room(self, why: str) -> ConfigError:
        return ConfigError(f"Cannot keep weights in {self.folder}: {why}. Make room, or set INFERCORE_CACHE_DIR.")


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _finish(file: BinaryIO, path: Path) -> None:
    with file:
        file.flush()
        os.fsync(file.fileno())
    publish(Path(file.name), path)


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]
