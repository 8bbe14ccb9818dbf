"""Finds the files that a model's name stands for: on disk, on the Hub, or in Ollama's folder."""

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from infercore import ModelError
from infercore.models import HubFiles
from infercore_gguf import ollama
from infercore_gguf.header import MAGIC, Header, read_header

logger = logging.getLogger("infercore.gguf")

_SPLIT = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_ON_THE_HUB = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+(?:@[^\s:]+)?):([\w./+-]+)")
_TYPE = re.compile(r"(?:^|[-./])((?:ud-)?(?:[it]?q\d\w*|b?f\d+|mxfp4\w*))$")
_BESIDE_A_MODEL = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^(mtp|eagle3|dflash)-", re.IGNORECASE)


@dataclass(frozen=True)
class Location:
    """`files` are in order. They are absolute paths, or with a `hub`, names in that repository."""

    files: list[str]
    hub: HubFiles | None = None

    def header(self, file: str) -> Header:
        if self.hub and not (self.hub.folder / file).is_file():
            return self.hub.peek(file, partial(read_header, file, size=None))
        path = self.hub.folder / file if self.hub else Path(file)
        return read_header(file, partial(_read, path, 0), path.stat().st_size)

    def read(self, file: str, start: int, length: int) -> bytes:
        return self.hub.read(file, start, length) if self.hub else _read(Path(file), start, length)


def locate(model: str) -> Location | None:
    """Return None unless the name is that of a GGUF model."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return None
    if os.path.isfile(path):
        return _on_disk(path) if path.suffix.lower() == ".gguf" or _read(path, 0, len(MAGIC)) == MAGIC else None
    if model.startswith(ollama.PREFIX):
        return Location([str(ollama.find(model))])
    if on_the_hub := _ON_THE_HUB.fullmatch(model):
        return _on_the_hub(*on_the_hub.groups())
    if path.suffix.lower() == ".gguf":
        raise ModelError(f"There is no file {path}. For one on Hugging Face, give REPO:TYPE or REPO:FILE.gguf.")
    return None


def present(repositories: Mapping[str, Collection[str]]) -> Iterator[str]:
    """Yield those in the Hub's cache and Ollama's. One goes by its file where its type would mean another."""
    for repository, names in repositories.items():
        for name in _models(names):
            tag = found[1].upper() if (found := _TYPE.search(_stem(name))) else name
            yield f"{repository}:{tag if _fitting(tag, names)[:1] == [name] else name}"
    yield from ollama.names()


def _on_disk(path: Path) -> Location:
    """Parts are looked for beside a link that has a part's number, since in the Hub's cache its target has none."""
    if not _SPLIT.search(path.name) and _SPLIT.search((target := path.resolve()).name):
        path = target
    files = [str(path.absolute().with_name(name)) for name in _parts(path.name)]
    if absent := [file for file in files if not os.path.isfile(file)]:
        raise ModelError(f"{path.name} is one of {len(files)} parts, and {absent[0]} is missing. Fetch that file too.")
    return Location(files)


def _on_the_hub(repository: str, tag: str) -> Location:
    hub = HubFiles(repository, partial(_choose, tag))
    if hub.chosen:
        logger.info("%s:%s is %s.", repository, tag, hub.chosen[0])
        return Location(hub.chosen, hub)
    if fitting := _fitting(tag, hub.names):
        absent = next(part for part in _parts(fitting[0]) if part not in hub.names)
        raise ModelError(f"{repository} has {fitting[0]}, but not its part {absent}. Choose another type.")
    if not (models := _models(hub.names)):
        raise ModelError(f"{repository} has no GGUF file. Leave out :{tag} to use any safetensors that it has.")
    what = f"file {tag}" if _is_gguf(tag) else f"GGUF file of the type {tag}"
    raise ModelError(f"{repository} has no {what}. It has: {', '.join(models)}.")


def _choose(tag: str, names: Collection[str]) -> list[str]:
    """Return the parts of the best model that has them all."""
    return next((parts for name in _fitting(tag, names) if {*(parts := _parts(name))} <= {*names}), [])


def _fitting(tag: str, names: Collection[str]) -> list[str]:
    """`tag` is a file's name, or the type that ends one.

    UD-Q4_K_M never stands in for Q4_K_M, or the choice would depend on what is cached. The _XL types are only UD.
    """
    wanted = _stem(tag)
    if _is_gguf(tag):
        fitting = [name for name in _files(names) if f"/{_stem(name)}".endswith(f"/{wanted}")]
        return sorted(fitting, key=lambda name: (name != tag, len(name)))
    ending = re.compile(rf"(^|[-./]|_(?=[a-z]+\d)){re.escape(wanted)}$")  # K_M is no type, though it follows a _
    fitting = [name for name in _models(names) if ending.search(_stem(name))]
    return sorted(
        (name for name in fitting if wanted.endswith("_xl") or not _stem(name).endswith(f"-ud-{wanted}")), key=len
    )


def _stem(name: str) -> str:
    """Return what the names of all a model's parts have in common."""
    return _SPLIT.sub("", name).lower().removesuffix(".gguf")


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _files(names: Collection[str]) -> list[str]:
    """The names come from a server, and one that would lead out of the cache's folder is left out."""
    return sorted(name for name in names if _is_gguf(name) and {"", ".."}.isdisjoint(re.split(r"[/\\]", name)))


def _models(names: Collection[str]) -> list[str]:
    """Return the first file of each."""
    return [name for name in _files(names) if not _BESIDE_A_MODEL.search(PurePosixPath(name).name) and _is_first(name)]


def _is_first(name: str) -> bool:
    return (split := _SPLIT.search(name)) is None or int(split[1]) == 1


def _parts(name: str) -> list[str]:
    if (split := _SPLIT.search(name)) is None or int(split[2]) < 2:
        return [name]
    return [f"{name[: split.start(1)]}{number:05}{name[split.end(1) :]}" for number in range(1, int(split[2]) + 1)]


def _read(path: Path, start: int, length: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
