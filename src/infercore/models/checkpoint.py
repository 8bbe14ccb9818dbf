"""A model as it is published: a config, a tokenizer and weights."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from infercore.contract import ModelError
from infercore.models.config import Config
from infercore.models.families import BUILT_IN
from infercore.models.hub import HubSource
from infercore.models.packed import read_packed_bits
from infercore.models.random_weights import RandomWeights
from infercore.models.source import CONFIG, TOKENIZER, FolderSource, Source, other_weights, read_json
from infercore.models.spec import DecoderSpec, Family
from infercore.models.tensors import TensorReader
from infercore.models.vocabulary import read_tokenizer
from infercore.models.weights import DecoderWeights
from infercore.tokenization.huggingface import HuggingFaceTokenizer
from infercore.tokenization.numbers import NumberTokenizer


class Checkpoint:
    """Opens a folder, or a Hugging Face id with an optional `@revision`. No weights are fetched until they are read.

    With `random_weights`, only `config.json` is needed, and `model` may be that file itself.

    Attributes:
        spec: The architecture.
        weights: Reads tensors in the spec's layout.
        folder: Where the files are on this machine.
        packed_bits: The bits of most of its matrices, if it is stored quantised in MLX's format.
    """

    def __init__(
        self, model: str | Source, families: Iterable[Family] = BUILT_IN, *, random_weights: bool = False
    ) -> None:
        self._source = _locate(model, random_weights) if isinstance(model, str) else model
        self._is_random = random_weights
        self.folder = self._source.folder
        self._config = Config(read_json(self.folder / CONFIG))
        label = model if isinstance(model, str) else "The model"
        self.spec = _read_spec(label, self._config, families)
        self.packed_bits = read_packed_bits(label, self._config)
        self.weights = (RandomWeights if random_weights else DecoderWeights)(self.spec, TensorReader(self._source))

    @property
    def revision(self) -> str:
        """The Hub's commit, or a digest of a folder's files. It is a key for anything made from the weights."""
        return "random" if self._is_random else self._source.revision

    @property
    def fingerprint(self) -> str:
        """The Hub's commit, or a digest of a folder's contents. Two machines with the same model have the same."""
        return "random" if self._is_random else self._source.fingerprint

    @property
    def dtype(self) -> str:
        """The type that the config names for the weights: `bfloat16`, `float16`, or else `float32`."""
        named = self._stated("dtype") or self._stated("torch_dtype")
        return str(named) if named in ("bfloat16", "float16") else "float32"

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return read_json(self.folder / "generation_config.json")

    @property
    def end_ids(self) -> list[int]:
        """Those that the configs list. The tokenizer may add its own."""
        listed = Config(self.generation_config).get("eos_token_id", self._stated("eos_token_id", []))
        ids = listed if isinstance(listed, list) else [listed]
        if not all(type(token) is int for token in ids):
            raise ModelError(f"eos_token_id in {self.folder} must be an id or a list of ids, not {listed!r}.")
        return ids

    @cached_property
    def tokenizer(self) -> HuggingFaceTokenizer | NumberTokenizer:
        if self._is_random and not (self.folder / TOKENIZER).is_file():
            return NumberTokenizer(self.spec.vocab_size)
        return read_tokenizer(self.folder, self.end_ids, self.spec.vocab_size)

    def _stated(self, name: str, default: Any = None) -> Any:
        """A multimodal model may state it only for its text."""
        return self._config.get(name, (self._config.section("text_config") or self._config).get(name, default))


def source_of(checkpoint: Checkpoint) -> Source:
    """For the core alone, which passes a checkpoint's files between machines."""
    return checkpoint._source


def _locate(model: str, config_only: bool) -> Source:
    path = Path(os.path.expanduser(model))  # unlike Path.expanduser, this leaves an unknown user alone
    if config_only and path.name == CONFIG and os.path.isfile(path):
        path = path.parent
    if model and os.path.isdir(path):
        if not (path / CONFIG).is_file():
            raise ModelError(
                f"{path} has no {CONFIG}, so it is not a model's folder. {other_weights(model, os.listdir(path))}"
            )
        return FolderSource(path.resolve())
    if model.lower().endswith(".gguf") or path.name.startswith("pytorch_model"):
        raise ModelError(f"{model!r} is not a folder. {other_weights(str(path.parent), [path.name])}")
    if os.path.exists(path) or path.is_absolute() or model.startswith((".", "~")):
        raise ModelError(f"{model!r} is not a folder. Give one with a {CONFIG} and safetensors, or a Hugging Face id.")
    return HubSource(model, config_only=config_only)


def _read_spec(model: str, config: Config, families: Iterable[Family]) -> DecoderSpec:
    readers = {family.model_type: family.read for family in families}
    model_type = str(config.get("model_type"))
    if model_type not in readers:
        raise ModelError(f"{model} is of the family {model_type!r}. infercore supports: {', '.join(sorted(readers))}.")
    return readers[model_type](config)
