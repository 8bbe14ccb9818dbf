"""Ollama's folder of models, which is only read.

`manifests/HOST/NAMESPACE/NAME/TAG` lists a model's layers, and each layer is the file `blobs/sha256-HEX`.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from infercore import ModelError

PREFIX = "ollama:"
SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")

_HOST, _NAMESPACE, _TAG = "registry.ollama.ai", "library", "latest"
_NAME = re.compile(r"(?:(?:(?:https?://)?(\w[\w.:-]*)/)?(\w[\w-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_LAYER = "application/vnd.ollama.image."
_MAX_MANIFEST_BYTES = 2**23  # a model in safetensors has a layer for each tensor


def find(model: str) -> Path:
    """Return the GGUF file of `ollama:[[HOST/]NAMESPACE/]NAME[:TAG]`. As in Ollama, case does not count.

    The name is compared with those that are there, and never made into a path.
    """
    name = model.removeprefix(PREFIX)
    if (parts := _NAME.fullmatch(name)) is None:
        raise ModelError(f"{model!r} names no model. Write {PREFIX}NAME:TAG, with a name that 'ollama list' shows.")
    wanted = _short_name(parts[1] or _HOST, parts[2] or _NAMESPACE, parts[3], parts[4] or _TAG)
    folders = _folders()
    present: set[str] = set()
    for folder in folders:
        manifests = _manifests(folder)
        if fitting := [each for each in manifests if each.lower() == wanted.lower()]:
            return _model_blob(wanted, folder, manifests[wanted if wanted in fitting else fitting[0]])
        present.update(manifests)
    places = ", ".join(f"{folder}{' (no permission to read it)' * _is_closed(folder)}" for folder in folders)
    raise ModelError(
        f"Ollama has no model {wanted} in {places}. It has: {', '.join(sorted(present)) or 'none'}. "
        f"Run 'ollama pull {wanted}', or set OLLAMA_MODELS to its folder."
    )


def names() -> list[str]:
    """Return what `find` takes for each model in Ollama's folders."""
    return sorted({PREFIX + name for folder in _folders() for name in _manifests(folder)})


def _folders() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    named = [os.path.expanduser(name) for name in (chosen, "~/.ollama/models") if name]
    return list(dict.fromkeys([*(Path(name).absolute() for name in named), SERVICE_FOLDER]))


def _manifests(folder: Path) -> dict[str, Path]:
    """By the names that `ollama list` shows."""
    try:
        paths = sorted((folder / "manifests").glob("*/*/*/[!.]*"))
    except OSError:
        return {}
    return {_short_name(*path.parts[-4:]): path for path in paths if os.path.isfile(path)}


def _is_closed(folder: Path) -> bool:
    try:
        os.listdir(folder / "manifests")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _short_name(host: str, namespace: str, name: str, tag: str) -> str:
    if host.lower() != _HOST:
        return f"{host}/{namespace}/{name}:{tag}"
    return f"{name}:{tag}" if namespace.lower() == _NAMESPACE else f"{namespace}/{name}:{tag}"


def _model_blob(name: str, folder: Path, manifest: Path) -> Path:
    layers = _layers(name, manifest)
    kinds = [str(layer.get("mediaType")).removeprefix(_LAYER) for layer in layers]
    if "adapter" in kinds:
        raise ModelError(f"Ollama's {name} has a LoRA adapter, which infercore does not apply. Use a merged model.")
    if "model" not in kinds and "tensor" in kinds:
        raise ModelError(f"Ollama keeps {name} as separate tensors, and not as GGUF. Pull a tag such as q4_K_M.")
    if "model" not in kinds:
        raise ModelError(
            f"Ollama's {name} has no weights here, as a cloud model has none. Pull a tag that runs locally."
        )
    if (count := kinds.count("model")) > 1:
        raise ModelError(
            f"Ollama's {name} is in {count} files, and infercore reads one. Give the GGUF file's own path."
        )
    if (digest := _DIGEST.fullmatch(str(layers[kinds.index("model")].get("digest")))) is None:
        raise _damaged(name, manifest, "the model's digest is not a SHA-256")
    if not os.path.isfile(blob := folder / "blobs" / f"sha256-{digest[1]}"):
        raise ModelError(f"{blob}, which has the weights of {name}, is missing. Run 'ollama pull {name}'.")
    return blob


def _layers(name: str, manifest: Path) -> list[dict[str, Any]]:
    try:
        with manifest.open("rb") as file:
            content = json.loads(file.read(_MAX_MANIFEST_BYTES))
    except OSError as error:
        raise ModelError(f"Cannot read {manifest}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        raise _damaged(name, manifest, "it is not JSON") from None
    layers = (content.get("layers") or []) if isinstance(content, dict) else None
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise _damaged(name, manifest, "it has no list of layers")
    return layers


def _damaged(name: str, manifest: Path, why: str) -> ModelError:
    return ModelError(f"The manifest {manifest} is damaged: {why}. Run 'ollama pull {name}'.")
