"""Checkpoints from the Hugging Face Hub, kept in its usual cache."""

import fnmatch
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub import constants

from infercore.contract import ModelError
from infercore.models.downloads import ask, beginning_of, read_range
from infercore.models.headers import PREFIX_BYTES, Entry, header_length, parse_header
from infercore.models.shards import PATTERN, find_index
from infercore.models.source import (
    CONFIG,
    MERGES,
    MODULES,
    SMALL_FILES,
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    is_adapter,
    other_weights,
    pooler_files,
    small_files,
)
from infercore.models.tensors import names_in, read_weight_map

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_LISTING_TIMEOUT_S = 20
_OPTIONAL_LISTING_TIMEOUT_S = 5
_OF_A_TOKENIZER = tuple(name for name in SMALL_FILES if name not in (CONFIG, WEIGHTS_INDEX))
_ONLY_CACHED = ContextVar("only_cached", default=False)


@contextmanager
def only_cached() -> Iterator[None]:
    """A checkpoint that is opened in this block, in any format, never asks the Hub: not then, and not afterwards."""
    token = _ONLY_CACHED.set(True)
    try:
        yield
    finally:
        _ONLY_CACHED.reset(token)


class HubSource:
    """A cached model is used as it is, without asking the network for a newer one. A `dry_run` fetches no weights."""

    def __init__(self, model_id: str, *, config_only: bool = False, dry_run: bool = False) -> None:
        problem = f"{model_id!r} is not a folder, and cannot be fetched from Hugging Face"
        self._remote = remote = _Repository(model_id, problem)
        self.repository, self._is_dry_run = remote.name, dry_run
        self.may_download = not (dry_run or remote.is_offline)
        if config_only:
            self.folder = remote.cached(CONFIG) or remote.download([CONFIG])
        else:
            self.folder = remote.completed(remote.cached(CONFIG), SMALL_FILES)
        self.revision = self.fingerprint = remote.revision = self.folder.name

    def fetch_pooler_files(self) -> None:
        """A first download brings them. This is for a model that is known to pool, in a cache that another filled."""
        if not (self.lacks(MODULES) or (self.folder / MODULES).is_file() or self._remote.is_offline):
            self._remote.fetch_listed(SMALL_FILES, self._remote.listing())

    def fetch(self, name: str) -> Path:
        if (path := self.folder / name).is_file():
            return path
        if self._is_dry_run and name.endswith(".safetensors"):
            raise ModelError(f"{name} of {self.repository} has not been downloaded.")
        return self._remote.fetch(name)

    def index(self) -> Mapping[str, str] | None:
        if (index := find_index(self, verify=False)) is None and self.lacks(WEIGHTS):
            advice = other_weights(self.repository, self._remote.listing())
            raise ModelError(f"{self.repository} has no {WEIGHTS}. {advice}")
        return index

    def tensor_names(self, name: str) -> list[str]:
        return names_in(path) if (path := self.folder / name).is_file() else list(self.remote_header(name))

    def remote_header(self, name: str) -> dict[str, Entry]:
        """Read only the beginning of a file of weights."""

        def parse(first: Callable[[int], bytes]) -> dict[str, Entry]:
            length = header_length(name, first(PREFIX_BYTES))
            return parse_header(name, first(PREFIX_BYTES + length)[PREFIX_BYTES:])

        return self._remote.peek(name, parse)

    def lacks(self, name: str) -> bool:
        return self._remote.lacks(self.folder, name)

    def shards(self) -> list[str]:
        cached = [path.name for path in self.folder.glob(PATTERN)]
        is_whole = cached and all(name.endswith(f"-of-{len(cached):05}.safetensors") for name in cached)
        return cached if is_whole else fnmatch.filter(self._remote.listing(), PATTERN)


class HubFiles:
    """One commit of the repository `NAME` or `NAME@REVISION`, for a checkpoint format.

    `wanted` chooses among its files. It is first given those in the cache, and the Hub is asked if it chooses none.

    Attributes:
        chosen: What `wanted` returned.
        names: What it chose from.
        folder: Where the files are, or will be.
    """

    def __init__(self, model_id: str, wanted: Callable[[Collection[str]], list[str]]) -> None:
        self._remote = remote = _Repository(model_id, f"{model_id!r} cannot be fetched from Hugging Face")
        folder = remote.snapshot()
        cached = (path for path in folder.rglob("*") if path.is_file())
        self.names = {path.relative_to(folder).as_posix() for path in cached}
        self._unpinned: str | None = None
        if not (chosen := wanted(self.names)):
            self.names, self._unpinned = remote.listing(), remote.revision
            chosen, folder = wanted(self.names), remote.listed_snapshot()
        self.chosen, self.folder, remote.revision = chosen, folder, folder.name

    def fetch(self, name: str) -> Path:
        """Return a file's path, downloading it if need be.

        Only then does a branch move to this commit, since that hides the files that the cache has of an older one.
        """
        if not (path := self.folder / name).is_file():
            path = self._remote.fetch(name)
        if self._unpinned is not None:
            self._remote.pin(self._unpinned)
            self._unpinned = None
        return path

    def peek(self, name: str, read: Callable[[Callable[[int], bytes]], _Result]) -> _Result:
        """Read the beginning of a file on the Hub. `read` is given a function that returns its first so many bytes."""
        return self._remote.peek(name, read)

    def read(self, name: str, start: int, length: int) -> bytes:
        """Return a few of a file's bytes. It is downloaded only from a mirror that sends no ranges."""
        if not (self.folder / name).is_file():
            with suppress(ModelError):
                remote = self._remote
                return remote.ask(partial(read_range, remote.name, remote.revision, name, start, length))
        with self.fetch(name).open("rb") as file:
            file.seek(start)
            return file.read(length)


def tokenizer_folder(named: str) -> Path:
    """`named` is a folder, or a Hugging Face id that need have no weights."""
    if os.path.isdir(path := os.path.expanduser(named)):
        return Path(path)
    problem = f"The tokenizer {named!r} is not 'bytes' or a folder, and cannot be fetched from Hugging Face"
    remote = _Repository(named, problem)
    return remote.completed(remote.cached(TOKENIZER) or remote.cached(MERGES), _OF_A_TOKENIZER)


class _Repository:
    """One revision's files. Those that it turns out not to have are noted in the cache, as huggingface_hub does."""

    def __init__(self, model_id: str, problem: str) -> None:
        self.name, _, revision = model_id.partition("@")
        self.revision, self._model_id, self._problem = revision or "main", model_id, problem
        self._listed: set[str] | None = None
        self._commit, self._is_forbidden = "", _ONLY_CACHED.get()

    @property
    def is_offline(self) -> bool:
        return self._is_forbidden or constants.HF_HUB_OFFLINE

    def ask(self, request: Callable[[], _Result], problem: str | None = None) -> _Result:
        """Every request to the Hub goes through here."""
        if self._is_forbidden:
            raise ModelError(f"{self._model_id} is not all on this machine. Run: infercore pull {self._model_id}")
        return ask(self._problem if problem is None else problem, request)

    def cached(self, name: str) -> Path | None:
        """Return the cache's folder, if it has this file."""
        look = partial(huggingface_hub.try_to_load_from_cache, self.name, name, revision=self.revision)
        return Path(path).parent if isinstance(path := ask(self._problem, look), str) else None

    def snapshot(self) -> Path:
        """Return the cache's folder for this revision, which need not exist."""
        self.cached(CONFIG)  # it refuses a name that is no repository's
        reference = self._root / "refs" / self.revision
        return self._root / "snapshots" / (reference.read_text().strip() if reference.is_file() else self.revision)

    def listed_snapshot(self) -> Path:
        """The same for the commit that the listing was of."""
        return self._root / "snapshots" / self._commit

    def pin(self, revision: str) -> None:
        """Note that a branch or a tag is at the listing's commit, as a download by its name would."""
        if revision != self._commit:
            with suppress(OSError):  # the cache may be read-only
                (reference := self._root / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self._commit)

    def fetch(self, name: str) -> Path:
        if not self._is_forbidden:
            logger.info("Downloading %s of %s.", name, self.name)
        download = partial(huggingface_hub.hf_hub_download, self.name, name, revision=self.revision)
        return Path(str(self.ask(download, f"Cannot download {name} of {self.name}")))

    def peek(self, name: str, read: Callable[[Callable[[int], bytes]], _Result]) -> _Result:
        def request() -> _Result:
            with beginning_of(self.name, self.revision, name) as first:
                return read(first)

        return self.ask(request, f"Cannot download {name} of {self.name}")

    def completed(self, folder: Path | None, wanted: Collection[str]) -> Path:
        """Return a folder with all of `wanted` that there are. Another program may have cached only what it needed."""
        if folder is None:
            return self.fetch_listed(wanted, self.listing())
        self.revision = folder.name
        possible = small_files([name for name in wanted if not self.lacks(folder, name)])
        if (folder / WEIGHTS).is_file() and WEIGHTS_INDEX in possible:
            possible.remove(WEIGHTS_INDEX)
        if not (missing := [name for name in possible if not (folder / name).is_file()]):
            return folder
        is_usable = any((folder / name).is_file() for name in (TOKENIZER, MERGES))
        try:
            return self.fetch_listed(wanted, self.listing(is_needed=not is_usable))
        except ModelError:
            if not is_usable:
                raise
            if not self.is_offline:
                advice = "The cached files are used as they are. Set HF_HUB_OFFLINE=1 to skip the question."
                logger.warning(
                    "Of %s, the Hub did not give %s, or say that there is none. %s",
                    self.name,
                    " or ".join(missing),
                    advice,
                )
            return folder

    def lacks(self, folder: Path, name: str) -> bool:
        if (folder / name).is_file():
            return False
        return _note(folder, name).is_file() if self._listed is None else name not in self._listed

    def listing(self, *, is_needed: bool = True) -> set[str]:
        if self._listed is None:
            timeout = _LISTING_TIMEOUT_S if is_needed else _OPTIONAL_LISTING_TIMEOUT_S
            request = partial(huggingface_hub.model_info, self.name, revision=self.revision, timeout=timeout)
            info = self.ask(request)
            self._listed, self._commit = {file.rfilename for file in info.siblings or ()}, str(info.sha)
        return self._listed

    def download(self, names: Iterable[str]) -> Path:
        """Return the folder that they are in."""
        for name in names:
            path = self.ask(partial(huggingface_hub.hf_hub_download, self.name, name, revision=self.revision))
        return Path(str(path)).parents[name.count("/")]

    @property
    def _root(self) -> Path:
        return Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")

    def fetch_listed(self, wanted: Collection[str], listed: set[str]) -> Path:
        has_weights = any(name.endswith(".safetensors") and not is_adapter([name]) for name in listed)
        if CONFIG in wanted and not (CONFIG in listed and has_weights):
            advice = other_weights(self._model_id, listed)
            raise ModelError(f"{self.name} is not a checkpoint with a {CONFIG} and safetensors. {advice}")
        if not (names := small_files(listed.intersection(wanted))):
            raise ModelError(f"{self.name} has no tokenizer.")
        folder = self.download([*pooler_files(listed if CONFIG in wanted else ()), *names])
        shards = read_weight_map(folder / WEIGHTS_INDEX).values() if WEIGHTS_INDEX in names else ()
        with suppress(OSError):  # the cache may be read-only
            for name in {*wanted, WEIGHTS, MODULES, *shards} - listed:
                (note := _note(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        return folder


def _note(folder: Path, name: str) -> Path:
    return folder.parents[1] / ".no_exist" / folder.name / name
