"""`infercore torch convert`: writes safetensors for a model that is published only as `pytorch_model.bin`."""

import argparse
import json
import os
import pickle
import shutil
import sys
import zipfile
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import huggingface_hub
import torch
from safetensors.torch import save_file

from infercore import ConfigError, ModelError

_WEIGHTS, _INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
_KEPT = ("*.json", "*.txt", "*.jinja", "LICENSE*")  # the configs and the tokenizer, and never code


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="infercore torch")
    about = "Write a model's pytorch_model.bin as safetensors. No code in it is run."
    command = parser.add_subparsers(dest="command", required=True).add_parser("convert", help=about, description=about)
    command.add_argument("model", help="A folder, or a Hugging Face id with an optional @revision.")
    command.add_argument("target", type=Path, help="A new folder.")
    options = parser.parse_args(arguments)
    convert(options.model, target := Path(os.path.expanduser(options.target)))
    print(f"Wrote {target}. Give that as --model.", file=sys.stderr)


def convert(model: str, target: Path) -> None:
    """`target` appears whole or not at all."""
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ConfigError(f"{target} is already there. Name a new folder.")
    source = _locate(model)
    files = _weight_files(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{target.name}-", dir=target.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        for path in {
            path for pattern in _KEPT for path in source.glob(pattern) if not path.name.endswith(".index.json")
        }:
            shutil.copyfile(path, folder / path.name)
        weight_map: dict[str, str] = {}
        for number, file in enumerate(files, 1):
            name = f"model-{number:05}-of-{len(files):05}.safetensors" if len(files) > 1 else "model.safetensors"
            save_file(tensors := _read(source / file), folder / name, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, name)
            del tensors
        if len(files) > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        if target.exists():
            target.rmdir()
        folder.rename(target)


def _locate(model: str) -> Path:
    if os.path.isdir(path := os.path.expanduser(model)):
        return Path(path)
    repository, _, revision = model.partition("@")
    try:
        patterns = [*_KEPT, "pytorch_model*.bin"]
        return Path(huggingface_hub.snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # the classes depend on which HTTP library this huggingface_hub uses
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{model!r} is not a folder, and cannot be fetched from Hugging Face: {reason}") from None


def _weight_files(source: Path) -> list[str]:
    if not (source / "config.json").is_file() or not any((source / name).is_file() for name in (_WEIGHTS, _INDEX)):
        raise ModelError(f"{source} needs a config.json, and {_WEIGHTS} or its index.")
    if (source / _WEIGHTS).is_file():
        return [_WEIGHTS]
    try:
        files = sorted(set(json.loads((source / _INDEX).read_bytes())["weight_map"].values()))
        if files and all(Path(file).name == file for file in files):
            return files
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ModelError(f"{source / _INDEX} needs a weight_map that names files in its own folder.")


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ModelError(f"{path} is damaged, or holds objects that could run code. It has not been loaded.") from None
    except Exception as error:
        raise ModelError(f"Cannot read {path}: {str(error).partition(chr(10))[0] or 'it is empty'}") from None
    if (
        not isinstance(loaded, dict)
        or not loaded
        or not all(isinstance(each, torch.Tensor) for each in loaded.values())
    ):
        raise ModelError(f"{path} must hold tensors by their names, and nothing else.")
    # Tied tensors share memory, which safetensors refuses.
    owners = Counter(tensor.untyped_storage().data_ptr() for tensor in loaded.values())
    return {
        name: (tensor.clone() if owners[tensor.untyped_storage().data_ptr()] > 1 else tensor).contiguous()
        for name, tensor in loaded.items()
    }
