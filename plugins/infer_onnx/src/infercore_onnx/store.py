"""The folder of one checkpoint's converted files."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from infercore import ConfigError
from infercore_onnx.layout import FORMAT_VERSION


class Store:
    """A file is either whole or absent, even if a writer is killed or several processes start at once."""

    def __init__(self, cache_dir: Path, model_id: str, key: str) -> None:
        name = re.sub(r"[^\w.-]+", "-", Path(model_id).name, flags=re.ASCII).strip(".-")[:64] or "model"
        self.folder = cache_dir / f"v{FORMAT_VERSION}" / f"{name}-{key}"

    def has(self, name: str, size: int) -> bool:
        try:
            return (self.folder / name).stat().st_size == size
        except OSError:
            return False

    def ensure(self, name: str, write: Callable[[BinaryIO], object], size: int) -> Path:
        """Return the file's path, having called `write` if it was missing or not `size` bytes long."""
        if not self.has(name, size):
            try:
                self._write(name, write, size)
            except OSError as error:
                raise ConfigError(
                    f"Cannot write converted weights in {self.folder}: {error.strerror or error}. "
                    "Make room there, or set INFERCORE_CACHE_DIR to another folder."
                ) from error
        return self.folder / name

    def ensure_graph(self, key: str, build: Callable[[], bytes]) -> Path:
        """The same for a graph. Its size is known only once it is built, so its name records it."""
        for path in self.folder.glob(f"graph-{key}-*.onnx"):
            if path.name == f"graph-{key}-{path.stat().st_size}.onnx":
                return path
        graph = build()
        return self.ensure(f"graph-{key}-{len(graph)}.onnx", lambda file: file.write(graph), len(graph))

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
                partial.replace(self.folder / name)
            finally:
                partial.unlink(missing_ok=True)
