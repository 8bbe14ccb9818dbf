"""Where a checkpoint's files come from."""

import hashlib
import json
import os
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from infercore.contract import ModelError
from infercore.models.headers import PREFIX_BYTES, header_length, parse_header
from infercore.models.packed import ALTERNATIVE

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER, VOCABULARY, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_WITHOUT_TOKENIZER = (VOCABULARY, MERGES, "added_tokens.json")
SMALL_FILES = (
    TOKENIZER,
    *_WITHOUT_TOKENIZER,
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    "tokenizer_config.json",  # the last of the tokenizer's, for the same reason as the config
    "generation_config.json",
    WEIGHTS_INDEX,
    CONFIG,  # last: after an interrupted download it is missing, and the next start carries on
)
"""All that is read of a checkpoint but its weights."""

_SAMPLES, _SAMPLE_BYTES = 16, 4096


class Source(Protocol):
    @property
    def folder(self) -> Path:
        """Holds all of the model's small files. The weights may not be there yet."""

    @property
    def revision(self) -> str:
        """Changes whenever the weights or the config do. It is safe in a file name."""

    @property
    def fingerprint(self) -> str:
        """Is the same for a copy on another machine."""

    def fetch(self, name: str) -> Path:
        """Return the local path of a weights file, downloading it if need be."""


@dataclass(frozen=True)
class FolderSource:
    """A checkpoint that is already on this machine."""

    folder: Path
    _stamps: dict[str, str] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def revision(self) -> str:
        # Hashing gigabytes would slow every start. Samples catch a swap that keeps the size and the time.
        digest = hashlib.sha256()
        for path in sorted(self.folder.iterdir()):
            if path.is_file() and (path.name in (CONFIG, WEIGHTS_INDEX) or path.suffix == ".safetensors"):
                digest.update(os.fsencode(self._stamps.setdefault(path.name, _stamp(path))))
                with path.open("rb") as file:
                    for sample in range(_SAMPLES):
                        file.seek(path.stat().st_size * sample // _SAMPLES)
                        digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:40]

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256((self.folder / CONFIG).read_bytes())
        for path in sorted(self.folder.glob("[!.]*.safetensors")):
            with path.open("rb") as file:
                digest.update(header := file.read(header_length(path.name, file.read(PREFIX_BYTES))))
                for entry in parse_header(path.name, header).values():  # a part of every tensor
                    file.seek(entry.start + max(entry.size - _SAMPLE_BYTES, 0) // 2)
                    digest.update(file.read(min(entry.size, _SAMPLE_BYTES)))
        return digest.hexdigest()[:40]

    def fetch(self, name: str) -> Path:
        path = self.folder / name
        if not path.is_file():
            others = [path.name for path in self.folder.iterdir()] if name == WEIGHTS else []
            raise ModelError(f"{self.folder} has no {name}. {other_weights(str(self.folder), others)}")
        # A cluster loads layers long after it starts. They must not be another model's, kept under this revision.
        if name in self._stamps and self._stamps[name] != _stamp(path):
            raise ModelError(f"{path} has changed since the model was opened. Start again to use the new one.")
        return path


def small_files(present: Collection[str]) -> list[str]:
    """Those of `SMALL_FILES` that are read, of a checkpoint with these files."""
    return [
        name for name in SMALL_FILES if name in present and not (TOKENIZER in present and name in _WITHOUT_TOKENIZER)
    ]


def other_weights(model: str, names: Collection[str]) -> str:
    """Say what to do about a model that has these files and no safetensors."""
    if any(name.startswith("pytorch_model") for name in names):
        return f"Its weights are pickled. Convert them once: infercore torch convert {shlex.quote(model)} NEW_FOLDER"
    if any(name.lower().endswith(".gguf") for name in names):
        return f"It is GGUF, which infercore does not read. {ALTERNATIVE}"
    return "infercore reads weights only from safetensors files."


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{path.name}/{status.st_size}/{status.st_mtime_ns}/"


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        value = json.loads(path.read_bytes())  # as bytes, so that a byte order mark is understood
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value
