"""The disk cache's folder: owner-only files under a size limit. Its methods block, and run one at a time."""

import errno
import os
import re
import secrets
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from infercore.contract import Array, ConfigError
from infercore.engine.sizes import format_size
from infercore.runtime.disk import files
from infercore.runtime.disk.entries import Entry

SUBFOLDER = "infercore-prefixes"

_PARTIAL = re.compile(r"[0-9a-f]{32}\.partial")
_ABANDONED_S = 60
_SLACK = 16  # eviction frees this fraction of the limit more than it must, since it reads every file's time


class PrefixFolder:
    """Processes share it with no lock: a file appears whole, by a rename, and any may vanish at any time.

    A file's modification time is when a prompt last used it. One prompt's files all get the same, and of those the
    last is evicted first, since it is of no use without the ones before it. Only files with our names are deleted.

    Attributes:
        entries: Those that were there at the last look. Any thread may read it.
    """

    def __init__(self, parent: Path, limit: int) -> None:
        self.path, self.limit = parent / SUBFOLDER, limit
        self.entries: frozenset[Entry] = frozenset()
        self._known: dict[str, tuple[Entry, int]] = {}  # with each one's size
        try:
            self._create()
            self.refresh()
            self._make_room(0, ())
            if not os.access(self.path, os.W_OK):
                raise OSError(errno.EACCES, "It cannot be written to")
        except OSError as error:
            raise ConfigError(
                f"Cannot keep the prefix cache in {self.path}: {error.strerror or error}. "
                "Give --prefix-cache-dir a folder of your own."
            ) from error

    def refresh(self) -> None:
        """Learn what other processes have written and deleted, and delete what killed ones have left unfinished."""
        known, names = {}, []
        with suppress(OSError):  # the next write reports it
            names = os.listdir(self.path)
        for name in names:
            if name in self._known:
                known[name] = self._known[name]
                continue
            with suppress(OSError):
                if entry := Entry.named(name):
                    known[name] = entry, (self.path / name).stat().st_size
                elif _PARTIAL.fullmatch(name) and (self.path / name).stat().st_mtime < time.time() - _ABANDONED_S:
                    (self.path / name).unlink()
        self._known = known
        self._publish()

    def touch(self, entries: Iterable[Entry], used_ns: int) -> None:
        for entry in entries:
            with suppress(OSError):
                os.utime(self.path / entry.name, ns=(used_ns, used_ns))

    def read(self, entry: Entry) -> list[Array]:
        """Raise an OSError or an UnusableFileError unless the file is sound."""
        with (self.path / entry.name).open("rb") as file:
            return files.read(file, entry.name)

    def write(self, entry: Entry, arrays: Sequence[Array], used_ns: int, spared: Collection[Entry]) -> None:
        """Raise an OSError if that fails, or if it would have to evict one of `spared`.

        Nothing is synced: what a power cut damages fails its checksum.
        """
        self._create()
        self.refresh()
        self._make_room(size := files.size_of(arrays), spared)
        draft = self.path / f"{secrets.token_hex(16)}.partial"
        try:
            with open(draft, "xb", opener=partial(os.open, mode=0o600)) as file:
                files.write(file, entry.name, arrays)
            draft.replace(self.path / entry.name)
        finally:
            draft.unlink(missing_ok=True)
        self.touch([entry], used_ns)
        self._known[entry.name] = entry, size
        self._publish()

    def delete(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            with suppress(OSError):
                (self.path / entry.name).unlink(missing_ok=True)
                self._known.pop(entry.name, None)
        self._publish()

    def _create(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        status = self.path.stat()
        if hasattr(os, "geteuid") and status.st_uid != os.geteuid():
            raise OSError(errno.EPERM, "It belongs to another user")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)

    def _make_room(self, size: int, spared: Collection[Entry]) -> None:
        sizes = dict(self._known.values())
        if (excess := sum(sizes.values()) + size - self.limit) <= 0:
            return
        if size + sum(sizes.get(entry, 0) for entry in spared) > self.limit:
            raise OSError(errno.EDQUOT, f"It needs more than the {format_size(self.limit)} of --prefix-cache-size")
        victims = []
        for entry in sorted(sizes.keys() - spared, key=self._eviction_order):
            victims.append(entry)
            if (excess := excess - sizes[entry]) <= -self.limit // _SLACK:
                break
        self.delete(victims)

    def _eviction_order(self, entry: Entry) -> tuple[int, int, bool]:
        used_ns = 0
        with suppress(OSError):
            used_ns = (self.path / entry.name).stat().st_mtime_ns
        return used_ns, -entry.end, entry.kind == "block"

    def _publish(self) -> None:
        self.entries = frozenset(entry for entry, _ in self._known.values())
