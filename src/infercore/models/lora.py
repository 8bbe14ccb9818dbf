"""A PEFT LoRA adapter, merged into each weight as that is read.

The adapter's tensors join the checkpoint's, and a section of the config says what each does. That is all a node needs.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import xxhash

from infercore.contract import Array, ModelError
from infercore.models.folder import require_unchanged, stamp_of
from infercore.models.headers import read_header
from infercore.models.names import WeightNames
from infercore.models.source import WEIGHTS, Source, read_json
from infercore.models.tensors import Tensor, TensorReader, names_in

Changes: TypeAlias = Mapping[str, Mapping[str, Any]]
"""For each tensor that changes, the names of its `base`, `down`, `up` and `magnitude`, and what scales the pair."""

SECTION = "infercore_lora"
_SETTINGS, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(?P<kind>lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector"
    r"|(base_layer\.)?(weight|bias))"
)
_ROOT = re.compile(r"^(model\.language_model|language_model\.model|model)\.")
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_magnitude_vector": "magnitude",
    "lora_embedding_A": "up",
    "lora_embedding_B": "down",  # a table's two are stored transposed
}
_VARIANTS = (
    *("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices", "lora_bias"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config"),
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others change the base model's weights


class AdaptedSource:
    """A checkpoint's files, and the adapter's as one more."""

    def __init__(self, base: Source, adapter: str) -> None:
        self._base, self._path = base, Path(os.path.expanduser(adapter), _WEIGHTS).absolute()
        self.folder, self.revision, self.fingerprint = base.folder, base.revision, base.fingerprint
        self._settings = _read_settings(self._path)
        self._names, self._stamp = names_in(self._path), stamp_of(self._path)

    def fetch(self, name: str) -> Path:
        if name != _WEIGHTS:
            return self._base.fetch(name)
        require_unchanged(self._path, self._stamp)
        return self._path

    def index(self) -> Mapping[str, str]:
        return self._index

    def tensor_names(self, name: str) -> list[str]:
        return [tensor for tensor, file in self._index.items() if file == name]

    def digest(self) -> str:
        with self._path.open("rb") as file:
            digest = xxhash.xxh3_128()
            while block := file.read(2**20):
                digest.update(block)
        return digest.hexdigest()

    def rows_of(self, tensor: str) -> int | None:
        """Return the first dimension of one of the adapter's own tensors."""
        return next(iter(read_header(self._path)[1][tensor].shape), None) if tensor in self._names else None

    def changes(self, names: WeightNames) -> dict[str, dict[str, Any]]:
        """A tied LM head is listed under its own name, with the embedding as its base, if either of the two changes."""
        changes: dict[str, dict[str, Any]] = {}
        head = f"{names.tied_head}.weight"
        for key in self._names:
            if (match := _KEY.fullmatch(key)) is None:
                raise ModelError(f"{self._path} has the tensor {key}, which infercore cannot merge.")
            module, kind = match["module"], match["kind"]
            stem = names.tied_head or names.head.name if module.rpartition(".")[2] == "lm_head" else module
            name = f"{stem}.{'bias' if kind.endswith('bias') else 'weight'}"
            stored = head if name == head else self._stored(name, names)
            change = changes.setdefault(stored, {"base": stored})
            change[_ROLES.get(kind, "base")] = key
            if kind in _ROLES:
                change["alpha"], change["is_table"] = self._alpha(module), "embedding" in kind or change.get("is_table")
                change["rank_power"] = 0.5 if self._settings.get("use_rslora") else 1
        if not changes:
            raise ModelError(f"{self._path} has no tensors.")
        embedding = names.as_stored(f"{names.embedding.name}.weight", self._index)
        if names.tied_head and changes.keys() & {head, embedding}:
            change = changes.setdefault(head, {"base": head})
            change["base"] = embedding if change["base"] == head else change["base"]
        return changes

    def _stored(self, name: str, names: WeightNames) -> str:
        """PEFT names a module as `transformers` does in memory, which may not be as the checkpoint does."""
        root, tail = names.embedding.name.rpartition(".")[0], _ROOT.sub("", name)
        for spelling in (name, names.optional_prefix + tail, f"{root}.{tail}"):
            if (stored := names.as_stored(spelling, self._index)) in self._index:
                return stored
        raise ModelError(f"The adapter changes {name}, which the model lacks. {self._advice}")

    def _alpha(self, module: str) -> float:
        try:
            patterns = (self._settings.get("alpha_pattern") or {}).items()
            fitting = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return float(next(fitting, self._settings.get("lora_alpha", 8)))
        except (re.error, AttributeError, TypeError, ValueError) as error:
            raise ModelError(f"The lora_alpha or alpha_pattern beside {self._path} is wrong: {error}.") from None

    @property
    def _advice(self) -> str:
        base = self._settings.get("base_model_name_or_path")
        return f"Give --model the one that it was trained on{f': {base}' if base else ''}."

    @cached_property
    def _index(self) -> Mapping[str, str]:
        base = self._base.index() or dict.fromkeys(self._base.tensor_names(WEIGHTS), WEIGHTS)
        return {**base, **dict.fromkeys(self._names, _WEIGHTS)}


def _read_settings(weights: Path) -> dict[str, Any]:
    folder = weights.parent
    if not (os.path.isfile(weights) and os.path.isfile(folder / _SETTINGS)):
        raise ModelError(
            f"--lora takes a folder that PEFT saved, with {_SETTINGS} and {_WEIGHTS}. {folder} is not one."
        )
    settings = read_json(folder / _SETTINGS)
    unlike = [name for name in _VARIANTS if settings.get(name)]
    unlike += ["peft_type"] * (settings.get("peft_type", "LORA") != "LORA")
    unlike += ["init_lora_weights"] * (settings.get("init_lora_weights") not in _PLAIN_STARTS)
    if unlike:
        raise ModelError(
            f"{folder / _SETTINGS} sets {unlike[0]} to {settings[unlike[0]]!r:.60}, which infercore cannot merge. "
            "Use PEFT's merge_and_unload(), and give the folder that you save as --model."
        )
    return settings


@dataclass(frozen=True)
class _Merged(Tensor):
    """`base + up @ down`, whose rows DoRA then scales to their `magnitude`. A row is always an output."""

    up: Array = field(kw_only=True)
    down: Array = field(kw_only=True)
    magnitude: Array | None = field(kw_only=True)

    def take(self, rows: Array | None = None) -> Array:
        own = slice(None) if rows is None else rows
        if self.shape != (shape := (len(self.up), self.down.shape[1])):
            raise ModelError(f"{self.name} is {self.shape}, and the adapter's is {shape}. It is for another model.")
        merged: Array = super().take(rows).astype(np.float32) + self.up[own] @ self.down
        if self.magnitude is not None:
            merged *= (self.magnitude[own] / np.linalg.norm(merged, axis=1))[:, None]
        return merged


class AdaptedReader(TensorReader):
    def __init__(self, source: Source, changes: Changes) -> None:
        super().__init__(source)
        self._plain, self._changes = TensorReader(source), changes

    def __contains__(self, name: object) -> bool:
        return name in self._changes or super().__contains__(name)

    def tensor(self, name: str) -> Tensor:
        change = self._changes.get(name, {})
        base = super().tensor(change.get("base", name))
        if "alpha" not in change:
            return base
        up, down, magnitude = (
            self._plain.read(change[role]).astype(np.float32) if role in change else None
            for role in ("up", "down", "magnitude")
        )
        if up is not None and down is not None and up.ndim == down.ndim == 2:
            up, down = (up.T, down.T) if change["is_table"] else (up, down)
            fits = magnitude is None or (magnitude.shape == up.shape[:1] and not change["is_table"])
            if fits and up.shape[1] == len(down) > 0:
                scale = np.float32(change["alpha"] / len(down) ** change["rank_power"])
                stored = {each.name: getattr(base, each.name) for each in fields(base)}
                return _Merged(**stored, up=up * scale, down=down, magnitude=magnitude)
        raise ModelError(f"The adapter's tensors for {name} are not a LoRA pair that infercore can merge.")


def sources_of(tensors: Iterable[str], changes: Changes) -> list[str]:
    """Return all that is read to make these tensors."""
    made = (changes.get(name, {"base": name}) for name in tensors)
    return list(
        dict.fromkeys(each[role] for each in made for role in ("base", "up", "down", "magnitude") if role in each)
    )
