"""What this machine stores of each model: its download, and infercore's converted and fetched copies."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from infercore.contract import InfercoreError
from infercore.engine import machine
from infercore.engine.store import folder_name
from infercore.models.card import Card, card_of
from infercore.models.checkpoint import fetch_all, files_of
from infercore.models.hub import only_cached
from infercore.models.inventory import cached_repositories, local_names
from infercore.models.model import CheckpointModel
from infercore.plugins import Registry

_COPY = re.compile(r"(.+)-(?:[0-9a-f]{16}|[0-9a-f]{40})")


@dataclass(frozen=True)
class StoredModel:
    """With no `task`, there are only copies: the model was a path, or has gone, or is a head node's."""

    name: str
    task: str | None
    size: int
    converted_size: int


def stored_models() -> Iterator[StoredModel]:
    """Copies are known by the last part of a model's name, and count for the first model that has it."""
    registry, copies = Registry.installed(), _copies()
    for name in local_names(registry.checkpoint_formats.values()):
        if card := _card(registry, name):
            yield StoredModel(name, card.task, card.size, size_of(copies.pop(folder_name(name).lower(), ())))
    for folders in copies.values():
        yield StoredModel(folders[0].name.rpartition("-")[0], None, 0, size_of(folders))


def copies_of(model: str) -> list[Path]:
    return _copies().get(folder_name(model).lower(), []) if Path(model).name else []


def download_of(model: str) -> list[Path]:
    """Return what it has in Hugging Face's cache: a whole repository, or the files of one GGUF model among others."""
    name, _, tag = model.removeprefix("hf.co/").partition(":")
    if os.path.exists(model) or (repository := cached_repositories().get(name)) is None:
        return []
    if not tag:
        return [repository.repo_path]
    with only_cached():
        blobs = {file.resolve() for file in files_of(Registry.installed().checkpoint(model))}
    files = [file for revision in repository.revisions for file in revision.files]
    own = [file for file in files if file.blob_path.resolve() in blobs]
    return [repository.repo_path] if own == files else [*{p for file in own for p in (file.file_path, file.blob_path)}]


def size_of(paths: Iterable[Path]) -> int:
    """A link counts for nothing, since what it leads to is either among them or not ours."""
    files = (file for path in paths for file in (path, *path.rglob("*")))
    return sum(file.stat().st_size for file in files if file.is_file() and not file.is_symlink())


def delete(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path)


def _copies() -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for folder in sorted(machine.cache_dir().glob("*/v[0-9]*/*")):
        if folder.is_dir() and (parts := _COPY.fullmatch(folder.name)):
            found.setdefault(parts[1].lower(), []).append(folder)
    return found


def _card(registry: Registry, name: str) -> Card | None:
    """Return None for what infercore cannot run, or has only some of."""
    try:
        with only_cached():
            fetch_all(checkpoint := registry.checkpoint(name))
    except (InfercoreError, OSError):
        return None
    return card_of(CheckpointModel(name, checkpoint))
