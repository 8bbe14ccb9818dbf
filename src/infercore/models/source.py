"""Where a checkpoint's files come from."""

import json
import os
import re
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

from infercore.contract import ModelError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
NAMED_WEIGHTS = "transformers_weights"
"""The option in the config that names another file in place of those two."""
TOKENIZER, VOCABULARY, MERGES = "tokenizer.json", "vocab.json", "merges.txt"
TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
MODULES = "modules.json"
_OF_A_POOLER = re.compile(r"(modules|sentence_bert_config|config_sentence_transformers|\d+_\w+/config)\.json")
_WITHOUT_TOKENIZER = (VOCABULARY, MERGES, "added_tokens.json")
SMALL_FILES = (
    TOKENIZER,
    *_WITHOUT_TOKENIZER,
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    PROCESSOR_TEMPLATE,
    TOKENIZER_CONFIG,
    GENERATION_CONFIG,
    WEIGHTS_INDEX,
    CONFIG,  # last: after an interrupted download it is missing, and the next start carries on
)
"""All that is read of a model that generates, but its weights."""

_MOST_LISTED = 30
_LFS_POINTER = b"version https://git-lfs"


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

    def index(self) -> Mapping[str, str] | None:
        """Return the file of each tensor, or None if the checkpoint has them all in `WEIGHTS`."""

    def tensor_names(self, name: str) -> list[str]:
        """Return those in a weights file, without downloading it."""


def small_files(present: Collection[str]) -> list[str]:
    """Those of `SMALL_FILES` that are read, of a checkpoint with these files."""
    return [
        name for name in SMALL_FILES if name in present and not (TOKENIZER in present and name in _WITHOUT_TOKENIZER)
    ]


def pooler_files(present: Collection[str]) -> list[str]:
    """Those that sentence-transformers adds, of a checkpoint with these files. The list of its modules is last."""
    return sorted(filter(_OF_A_POOLER.fullmatch, present), key=lambda name: (name == MODULES, name))


def is_inside(name: object, ending: str) -> bool:
    """Whether a checkpoint's own `name` for a file has this ending, and stays within its folder on any system."""
    if not (isinstance(name, str) and name.endswith(ending)):
        return False
    return not PureWindowsPath(name).anchor and ".." not in PureWindowsPath(name).parts


def is_adapter(names: Collection[str]) -> bool:
    """Whether one of these files holds an adapter's weights, as PEFT or mlx-lm names them."""
    return any(
        name.endswith(("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")) for name in names
    )


def other_weights(model: str, names: Collection[str]) -> str:
    """Say what to do about a model that has these files and no safetensors."""
    if is_adapter(names):
        return (
            "It is a LoRA adapter. Give its base model as --model, and its folder as --lora. "
            "One of mlx-lm's must first be merged, with mlx_lm.fuse."
        )
    if any(name.startswith("pytorch_model") for name in names):
        return f"Its weights are pickled. Convert them once: infercore torch convert {shlex.quote(model)} NEW_FOLDER"
    if files := sorted(name for name in names if name.lower().endswith(".gguf")):
        example = f"{model}{os.sep if os.path.isdir(os.path.expanduser(model)) else ':'}{files[0]}"
        listed = ", ".join(files[:_MOST_LISTED])
        return f"Give one of its GGUF files, as in --model {shlex.quote(example)}. It has: {listed}."
    if others := sorted(name for name in names if name.endswith(".safetensors")):
        return f"It has {others[0]}, but infercore reads the layout of transformers: a {CONFIG} with {WEIGHTS}."
    return "infercore reads weights only from safetensors files."


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise ModelError(f"{path} is only a Git LFS pointer. Install git-lfs, and run 'git lfs pull' in that clone.")


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    try:
        refuse_lfs_pointer(path)
        value = json.loads(path.read_bytes())  # as bytes, so that a byte order mark is understood
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {path}: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object.")
    return value
