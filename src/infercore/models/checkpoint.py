"""A model as it is published: a config, a tokenizer and weights."""

import copy
import hashlib
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from infercore.contract import ModelError, Shard
from infercore.models.block_weights import BlockWeights
from infercore.models.blocks import BlockFormat
from infercore.models.config import Config
from infercore.models.families import BUILT_IN
from infercore.models.folder import FolderSource
from infercore.models.format_source import FormatSource, stored_tensors
from infercore.models.formats import CheckpointFormat
from infercore.models.hub import HubSource
from infercore.models.lora import SECTION, AdaptedReader, AdaptedSource, Changes, sources_of
from infercore.models.pooler import MODES, read_pooler
from infercore.models.random_weights import RandomWeights
from infercore.models.repacked import RepackedWeights
from infercore.models.schemes import read_scheme
from infercore.models.sliced_weights import SlicedWeights
from infercore.models.slices import SLICES_VERSION, Slicer
from infercore.models.source import (
    CONFIG,
    GENERATION_CONFIG,
    NAMED_WEIGHTS,
    TOKENIZER,
    WEIGHTS,
    WEIGHTS_INDEX,
    Source,
    is_adapter,
    other_weights,
    read_json,
)
from infercore.models.spec import DecoderSpec, Family
from infercore.models.tensors import TensorReader
from infercore.models.vocabulary import read_tokenizer, with_settings
from infercore.models.weights import DecoderWeights
from infercore.tokenization.huggingface import HuggingFaceTokenizer
from infercore.tokenization.numbers import NumberTokenizer

logger = logging.getLogger(__name__)

_TIED = "tie_word_embeddings"
_LIKE_OLLAMAS = re.compile(r"[a-z][\w.-]*(:[\w.-]+)?")


class Checkpoint:
    """Opens a folder, a Hugging Face id with an optional `@revision`, or whatever one of the `formats` does.

    No weights are fetched until they are read. `lora` is the folder of a PEFT adapter to merge into them.

    With `random_weights`, only `config.json` is needed, and `model` may be that file itself. A config that says that
    the LM head is tied is checked against one that is stored, which is read for that. A `dry_run` never downloads it.

    Attributes:
        spec: The architecture, of the family `model_type`.
        pooler: How it makes embeddings or scores, unless it generates. `pooling` overrules what its files state.
        weights: Reads tensors in the spec's layout.
        folder: Where the files are on this machine.
        format: `safetensors`, or the name of a `CheckpointFormat`.
        quant_method: How its safetensors are quantised, such as `awq` or `mlx`. It is empty for floats and GGUF.
        packed_bits: The bits of most of its matrices, if it is stored quantised in MLX's format.
        block_formats: The quantised ones that `weights.blocks` gives it in, the one with the most weights first.
    """

    def __init__(
        self,
        model: str | Source,
        families: Iterable[Family] = BUILT_IN,
        *,
        random_weights: bool = False,
        dry_run: bool = False,
        formats: Iterable[CheckpointFormat] = (),
        pooling: str | None = None,
        lora: str | None = None,
    ) -> None:
        known = {each.name: each for each in formats}
        self._source = _locate(model, known.values(), random_weights, dry_run) if isinstance(model, str) else model
        self._is_random = random_weights
        self.folder = self._source.folder
        self._config = Config(self._json(CONFIG))
        label = model if isinstance(model, str) else "The model"
        family = _family(label, self._config, families)
        self.model_type = family.model_type
        reader = TensorReader(self._source, self._source.remote_header if isinstance(self._source, HubSource) else None)
        self.spec = _with_tied_head(family, self._config)
        scheme = read_scheme(label, self._config)
        self.quant_method = scheme.method
        self.packed_bits = scheme.packed_bits
        self._amendments: dict[str, Any] = {}
        self.block_formats: tuple[BlockFormat, ...] = ()
        stored = None if random_weights else stored_tensors(label, self._config, known)
        self.format = stored[0].name if stored else "safetensors"
        if isinstance(self._source, HubSource) and not random_weights and (self.spec.pools or pooling in MODES):
            self._source.fetch_pooler_files()
        if isinstance(model, str) and not (random_weights or stored):  # a node is given a config that is amended
            if self._names_other_weights():
                self._amendments[NAMED_WEIGHTS] = None
            if self._has_own_head(reader):
                logger.warning("%s stores an LM head unlike its embedding. It is used, despite %s.", label, _TIED)
                self._amend(family, **{_TIED: False})
        if lora is not None:
            if stored or scheme.method or random_weights:
                raise ModelError(f"--lora merges into floats, and {label} has none. Give the unquantised model.")
            self._adapt(family, lora)
        self._changes: Changes = (self._config.section(SECTION) or Config({})).get("changes", {})
        self._reader = reader = AdaptedReader(self._source, self._changes) if self._changes else reader
        self.pooler = read_pooler(label, self._source, self._config, self.spec, reader, pooling)
        self.weights: DecoderWeights
        if stored:
            self._open_in_format(*stored, reader)
        else:
            self.spec, self.block_formats = self.spec.for_pooling() if self.pooler else self.spec, scheme.formats
            kind = RandomWeights if random_weights else RepackedWeights if scheme.formats else DecoderWeights
            self.weights = kind(self.spec, reader, scheme)

    @property
    def revision(self) -> str:
        """The Hub's commit, or a digest of a folder's files. It is a key for anything made from the weights."""
        return "random" if self._is_random else self._amended(self._source.revision)

    @property
    def fingerprint(self) -> str:
        """The Hub's commit, or a digest of a folder's contents. Two machines with the same model have the same."""
        return "random" if self._is_random else self._amended(self._source.fingerprint)

    @property
    def dtype(self) -> str:
        """The type that the config names for the weights: `bfloat16`, `float16`, or else `float32`.

        gpt-oss names none. No quantised checkpoint is meant for float32, so such a one has `bfloat16`.
        """
        named = self._stated("dtype") or self._stated("torch_dtype") or (self.quant_method and "bfloat16")
        return str(named) if named in ("bfloat16", "float16") else "float32"

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self._json(GENERATION_CONFIG)

    @property
    def end_ids(self) -> list[int]:
        """Those that the configs list. The tokenizer may add its own."""
        listed = self.generation_config.get("eos_token_id")
        listed = self._stated("eos_token_id", []) if listed in (None, []) else listed
        ids = listed if isinstance(listed, list) else [listed]
        if not all(type(token) is int for token in ids):
            raise ModelError(f"eos_token_id in {self.folder} must be an id or a list of ids, not {listed!r}.")
        return ids

    @cached_property
    def tokenizer(self) -> HuggingFaceTokenizer | NumberTokenizer:
        if self._is_random and not (isinstance(self._source, FormatSource) or (self.folder / TOKENIZER).is_file()):
            return NumberTokenizer(self.spec.vocab_size)
        return own_tokenizer(self, None)

    def _json(self, name: str) -> dict[str, Any]:
        return self._source.json_file(name) if isinstance(self._source, FormatSource) else read_json(self.folder / name)

    def _open_in_format(
        self,
        stored_as: CheckpointFormat,
        tensors: Mapping[str, tuple[BlockFormat, tuple[int, ...]]],
        reader: TensorReader,
    ) -> None:
        self.spec = stored_as.adapt(self.spec, self._config, {name: shape for name, (_, shape) in tensors.items()})
        self.spec = self.spec.for_pooling() if self.pooler else self.spec
        locate = self._source.locate if isinstance(self._source, FormatSource) else reader.locate
        self.weights = BlockWeights(self.spec, reader, tensors, locate)
        shares = Counter[BlockFormat]()
        for block_format, shape in tensors.values():
            shares[block_format] += math.prod(shape)
        self.block_formats = tuple(each for each, _ in shares.most_common() if each.size > 1)

    def _amend(self, family: Family, **values: Any) -> None:
        self._amendments |= values
        self._config = self._config.with_values(**values)
        self.spec = family.read(self._config)

    def _adapt(self, family: Family, folder: str) -> None:
        """An adapter may untie the LM head, and may bring an embedding with further tokens."""
        names, self._source = self.spec.names, (source := AdaptedSource(self._source, folder))
        changes = source.changes(names)
        amendments: dict[str, Any] = {SECTION: {"digest": source.digest(), "changes": changes}}
        if f"{names.tied_head}.weight" in changes:
            amendments[_TIED] = False
        embedding = changes.get(names.as_stored(f"{names.embedding.name}.weight", source.index()))
        if embedding and (rows := source.rows_of(embedding["base"])):
            amendments["vocab_size"] = rows
        self._amend(family, **amendments)

    def _stated(self, name: str, default: Any = None) -> Any:
        """A multimodal model may state it only for its text."""
        return self._config.get(name, (self._config.section("text_config") or self._config).get(name, default))

    def _names_other_weights(self) -> bool:
        named = self._config.get(NAMED_WEIGHTS, WEIGHTS)
        return (self.folder / WEIGHTS).is_file() if named == WEIGHTS_INDEX else named != WEIGHTS

    def _has_own_head(self, reader: TensorReader) -> bool:
        """As in `transformers`, a stored head overrules the config, unless it is a copy of the embedding."""
        names = self.spec.names
        try:
            if not names.tied_head or len(stems := names.stored_tables(reader)) < 2:
                return False
            for kind in ("weight", "scales", "biases"):
                stored = [name for stem in stems if (name := names.as_stored(f"{stem}.{kind}", reader)) in reader]
                if len(stored) == 1 or (stored and not reader.are_equal(*stored)):
                    return True
        except ModelError:
            # A file that is missing or damaged fails the stage that reads it. A failed download may work the next time.
            if isinstance(self._source, HubSource) and self._source.may_download:
                raise
        return False

    def _amended(self, digest: str) -> str:
        """The same files, read in another way, are another model."""
        return hashlib.sha256(f"{digest} {self._amendments}".encode()).hexdigest()[:40] if self._amendments else digest


def amended_config(checkpoint: Checkpoint) -> bytes | None:
    """For the core alone: the config by which a node reads the same model from its tensors, unless that is its own."""
    amendments = checkpoint._amendments
    return json.dumps(read_json(checkpoint.folder / CONFIG) | amendments).encode() if amendments else None


def tensors_of(checkpoint: Checkpoint, shard: Shard, present: Container[str]) -> list[str]:
    """For the core alone: what `DecoderSpec.tensors` returns, with those of any adapter."""
    return sources_of(checkpoint.spec.tensors(shard, present), checkpoint._changes)


def fetch_all(checkpoint: Checkpoint) -> None:
    """For the core alone: download any weights that are missing, and check their headers."""
    source, reader, count = checkpoint._source, checkpoint._reader, checkpoint.spec.n_layers
    if isinstance(source, FormatSource):
        for name in set(source.index().values()):
            source.fetch(name)
    elif not checkpoint._is_random:
        for name in tensors_of(checkpoint, Shard("whole", 0, count - 1, count), reader):
            reader.locate(name)
        for read in checkpoint.pooler.steps if checkpoint.pooler else ():
            read()


def files_of(checkpoint: Checkpoint) -> list[Path]:
    """For the core alone: the files of weights that are on this machine."""
    if not isinstance(source := checkpoint._source, FormatSource):
        return list(filter(Path.is_file, source.folder.glob("*.safetensors")))
    folder = source.contents.hub.folder if source.contents.hub else Path()
    return list(filter(Path.is_file, {folder / place.file for place in source.contents.tensors.values()}))


def for_context(checkpoint: Checkpoint, length: int) -> Checkpoint:
    """For the core alone: the same files, with the spec that `DecoderSpec.for_context` gives."""
    if (spec := checkpoint.spec.for_context(length)) is checkpoint.spec:
        return checkpoint
    longer = copy.copy(checkpoint)
    longer.spec = spec
    return longer


def largest_block(checkpoint: Checkpoint) -> int:
    """For the core alone: the most weights of a row that are stored as one."""
    return max((each.size for each in checkpoint.block_formats), default=1)


def sliced(checkpoint: Checkpoint, slicer: Slicer) -> Checkpoint:
    """For the core alone: a member's slice. It has a revision of its own, since what is made from it differs."""
    own = copy.copy(checkpoint)
    own.spec = slicer.spec(checkpoint.spec)
    own.weights = SlicedWeights(checkpoint.weights, own.spec, slicer)
    own._amendments = checkpoint._amendments | {"slice": (SLICES_VERSION, *astuple(slicer))}
    return own


def own_tokenizer(checkpoint: Checkpoint, template: str | None) -> HuggingFaceTokenizer:
    """For the core alone. A `template` takes the place of the checkpoint's."""
    source, settings = checkpoint._source, (checkpoint.end_ids, checkpoint.spec.vocab_size, template)
    if isinstance(source, FormatSource):
        return with_settings(source.contents.tokenizer(), source.contents.tokenizer_config, *settings)
    return read_tokenizer(checkpoint.folder, *settings)


def source_of(checkpoint: Checkpoint) -> Source:
    """For the core alone, which passes a checkpoint's files between machines."""
    return checkpoint._source


def _locate(model: str, formats: Iterable[CheckpointFormat], config_only: bool, dry_run: bool) -> Source:
    for each in formats:
        if (contents := each.open(model)) is not None:
            return FormatSource(each.name, contents)
    path = Path(os.path.expanduser(model))  # unlike Path.expanduser, this leaves an unknown user alone
    if config_only and path.name == CONFIG and os.path.isfile(path):
        path = path.parent
    if model and os.path.isdir(path):
        if not (path / CONFIG).is_file():
            raise ModelError(
                f"{path} has no {CONFIG}, so it is not a model's folder. {other_weights(model, os.listdir(path))}"
            )
        if is_adapter(os.listdir(path)) and any(path.glob("model*.safetensors")):
            logger.warning("%s also holds a LoRA adapter, which is applied only with --lora.", path)
        return FolderSource(path.resolve())
    if model.lower().endswith(".gguf") or re.fullmatch(r"ollama:.+|[\w.-]+/[\w.-]+(@\S+)?:[\w.-]+", model):
        raise ModelError(f'{model!r} needs the GGUF plugin. In infercore\'s source folder, run: pip install ".[gguf]"')
    if path.name.startswith("pytorch_model") or is_adapter([path.name]):
        raise ModelError(f"{model!r} is not a folder. {other_weights(str(path.parent), [path.name])}")
    if os.path.exists(path) or path.is_absolute() or model.startswith((".", "~")):
        raise ModelError(f"{model!r} is not a folder. Give one with a {CONFIG} and safetensors, or a Hugging Face id.")
    try:
        return HubSource(model, config_only=config_only, dry_run=dry_run)
    except ModelError as error:
        if not _LIKE_OLLAMAS.fullmatch(model):
            raise
        advice = f"If Ollama has it on this machine, give ollama:{model}. A Hugging Face id is like OWNER/NAME."
        raise ModelError(f"{error} {advice}") from error


def _family(model: str, config: Config, families: Iterable[Family]) -> Family:
    known = {family.model_type: family for family in families}
    model_type = str(config.get("model_type"))
    if model_type not in known:
        raise ModelError(f"{model} is of the family {model_type!r}. infercore supports: {', '.join(sorted(known))}.")
    return known[model_type]


def _with_tied_head(family: Family, config: Config) -> DecoderSpec:
    """Read the spec. If its head is tied, the family says what an untied one would be called."""
    spec = family.read(config)
    if spec.names.head == spec.names.embedding:
        with suppress(ModelError):  # a family may have no untied form
            if (head := family.read(config.with_values(**{_TIED: False})).names.head) != spec.names.head:
                return replace(spec, names=replace(spec.names, tied_head=head.name))
    return spec
