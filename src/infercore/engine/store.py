"""A folder of files that an engine can make again, such as converted weights."""

import hashlib
import os
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from infercore.contract import ConfigError
from infercore.engine.checksums import Checker, publish
from infercore.engine.config import EngineConfig


def folder_name(model_id: str) -> str:
    """Return how the names of a model's folders in the cache begin. A dash and a key follow it."""
    return re.sub(r"[^\w.-]+", "-", Path(model_id).name, flags=re.ASCII).strip(".-")[:64] or "model"


class Store:
    """A file is either whole or absent, even if a writer is killed or several processes start at once.

    Each is written with a checksum, and one that no longer matches it counts as absent.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._checker = Checker("made again")

    @classmethod
    def for_model(cls, config: EngineConfig, version: int) -> "Store":
        """The one for this checkpoint as it is now, and this `version` of the engine's format."""
        identity = config.checkpoint and f"{config.checkpoint.revision} {config.checkpoint.spec.names}"
        if config.checkpoint and config.checkpoint.spec.unlike_layers:
            identity = f"{identity} {[layer.names for layer in config.checkpoint.spec.layers]}"
        key = hashlib.sha256(str(identity).encode()).hexdigest()[:16]
        return cls(config.cache_dir / f"v{version}" / f"{folder_name(config.model_id)}-{key}")

    def has(self, name: str, size: int) -> bool:
        """Whether the file is there, `size` bytes long and undamaged. The first call for a file reads all of it."""
        return self._checker.has(self.folder / name, size)

    def read(self, name: str, into: memoryview) -> bool:
        """Fill these bytes from the file, and return what `has` would. It takes little longer than a plain read."""
        return self._checker.has(self.folder / name, into.nbytes, into.cast("B"))

    def ensure(self, name: str, write: Callable[[BinaryIO], object], size: int) -> Path:
        """Return the file's path, having called `write` if it was missing, damaged or not `size` bytes long."""
        if not self.has(name, size):
            try:
                self._write(name, write, size)
            except OSError as error:
                raise ConfigError(
                    f"Cannot write converted weights in {self.folder}: {error.strerror or error}. "
                    "Make room there, or set INFERCORE_CACHE_DIR to another folder."
                ) from error
        return self.folder / name

    def ensure_made(self, stem: str, suffix: str, make: Callable[[], bytes]) -> Path:
        """The same for a file whose size is known only once it is made. Its name has its checksum."""

        def name_of(data: bytes) -> str:
            return f"{stem}-{zlib.crc32(data):08x}{suffix}"

        for path in self.folder.glob(f"{stem}-*{suffix}"):
            with suppress(OSError):
                if self._checker.has(path) and path.name == name_of(path.read_bytes()):
                    return path
                path.unlink()
        data = make()
        return self.ensure(name_of(data), lambda file: file.write(data), len(data))

    def _write(self, name: str, write: Callable[[BinaryIO], object], size: int) -> None:
        from filelock import FileLock  # a start with everything cached need not wait for this import

        self.folder.mkdir(parents=True, exist_ok=True)
        # One name for all unfinished files, so the next conversion overwrites what a killed one left.
        partial = self.folder / "partial"
        with FileLock(self.folder / "lock"):
            if self.has(name, size):
                return
            try:
                with partial.open("wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                publish(partial, self.folder / name)
            finally:
                partial.unlink(missing_ok=True)
