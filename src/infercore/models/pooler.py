"""How a model turns its final hidden states into an embedding or a score, as sentence-transformers' files state it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from infercore.contract import Array, ModelError
from infercore.models.config import Config
from infercore.models.folder import FolderSource
from infercore.models.source import CONFIG, MODULES, TOKENIZER_CONFIG, WEIGHTS, Source, is_inside, read_json
from infercore.models.spec import DecoderSpec
from infercore.models.tensors import TensorReader

Task: TypeAlias = Literal["generate", "embed", "rerank"]
Step: TypeAlias = Callable[[Array], Array]

MODES = ("cls", "mean", "last")
_STATED_MODES = {"cls": "cls", "cls_token": "cls", "mean": "mean", "mean_tokens": "mean", "lasttoken": "last"}
_ACTIVATIONS: dict[str, Step] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
_CLASSIFIERS = {
    "bert.": ("bert.pooler.dense", "classifier"),
    "roberta.": ("classifier.dense", "classifier.out_proj"),
}


@dataclass(frozen=True, kw_only=True)
class Pooler:
    """The mean of the hidden states at some `positions` goes through each of the `steps`.

    Attributes:
        steps: Each reads any weights that it has, and returns a function of float32 `[N, width]`.
        max_length: The most tokens that the model is meant for.
        prompts: What to put before a text, by name, such as `query`.
        pools_prompt: Whether the mean includes that prompt.
    """

    task: Task = "embed"
    mode: str
    max_length: int
    steps: tuple[Callable[[], Step], ...] = ()
    normalizes: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    lowers_case: bool = False

    def positions(self, length: int, prompt_length: int) -> range:
        first = 0 if self.pools_prompt else min(prompt_length, length - 1)
        return {"cls": range(first, first + 1), "mean": range(first, length)}.get(self.mode, range(length - 1, length))


def read_pooler(
    label: str, source: Source, config: Config, spec: DecoderSpec, reader: TensorReader, mode: str | None
) -> Pooler | None:
    """Return None for a model that generates. A `mode` takes the place of what the files state, and may be `none`."""
    if mode == "none":
        if spec.pools:
            raise ModelError(f"{label} is an encoder, which cannot generate text. Leave out --pooling none.")
        return None
    folder = source.folder
    is_classifier = spec.is_encoder and "ForSequenceClassification" in str(config.get("architectures"))
    modules = _modules(folder / MODULES)
    if not (spec.pools or mode or any(kind == "Pooling" for kind, _ in modules)):
        return None
    own, shared = (
        read_json(folder / f"{name}.json") for name in ("sentence_bert_config", "config_sentence_transformers")
    )
    stated = own.get("max_seq_length") or read_json(folder / TOKENIZER_CONFIG).get("model_max_length")
    prompts = shared.get("prompts") if isinstance(shared.get("prompts"), dict) else {}
    pooler = Pooler(
        mode=mode or "",
        max_length=min(stated, spec.context_length) if type(stated) is int and stated > 1 else spec.context_length,
        normalizes=not modules,
        prompts={name: text for name, text in (prompts or {}).items() if isinstance(text, str)},
        default_prompt=shared.get("default_prompt_name"),
        lowers_case=own.get("do_lower_case") is True,
    )
    if pooler.default_prompt not in (None, *(names := sorted({"query", "document", *pooler.prompts}))):
        raise ModelError(f"{label} has the default prompt {pooler.default_prompt!r:.40}, but only: {', '.join(names)}.")
    if is_classifier and mode is None and not modules[1:]:
        return _reranker(label, pooler, config, spec, reader, shared.get("activation_fn"))
    for kind, path in modules:
        pooler = _with_module(label, pooler, kind, path, source)
    if not pooler.mode:
        raise ModelError(f"{label} has no {MODULES} that says how it pools. Give --pooling, as {' or '.join(MODES)}.")
    return pooler


def _modules(path: Path) -> list[tuple[str, str]]:
    """Return each one's class and folder."""
    if not path.is_file():
        return []
    try:
        return [(each["type"].rpartition(".")[2], str(each["path"])) for each in json.loads(path.read_bytes())]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"Cannot read {path} as a list of modules, each with a type and a path: {error}.") from None


def _with_module(label: str, pooler: Pooler, kind: str, path: str, source: Source) -> Pooler:
    if kind == "Transformer" and not path:
        return pooler
    if kind == "Normalize":
        return replace(pooler, normalizes=True)
    if kind not in ("Pooling", "Dense") or pooler.normalizes or not is_inside(name := f"{path}/{CONFIG}", CONFIG):
        raise ModelError(
            f"{label} has the module {kind!r} in {path!r}. infercore runs Transformer, Pooling, Dense and Normalize, "
            "in that order."
        )
    if not (settings := read_json(source.folder / name)):
        raise ModelError(f"{label} lacks {name}, which its {MODULES} names. Fetch that file.")
    if kind == "Pooling":
        mode = pooler.mode or _mode(label, settings)
        return replace(pooler, mode=mode, pools_prompt=settings.get("include_prompt") is not False)
    if settings.get("use_residual"):
        raise ModelError(f"{name} of {label} sets use_residual, which infercore does not support.")
    activation = _activation(label, settings.get("activation_function", "Tanh"))

    def read() -> Step:
        return _linear(TensorReader(FolderSource(source.fetch(f"{path}/{WEIGHTS}").parent)), "linear", activation)

    return replace(pooler, steps=(*pooler.steps, read))


def _mode(label: str, settings: Mapping[str, Any]) -> str:
    """Older files have a flag for each mode."""
    flags = [
        name.removeprefix("pooling_mode_") for name, is_on in settings.items() if "pooling_mode_" in name and is_on
    ]
    stated = settings.get("pooling_mode", flags or "mean")
    named = " and ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if named not in _STATED_MODES:
        raise ModelError(f"{label} pools by {named}. infercore has: {', '.join(MODES)}.")
    return _STATED_MODES[named]


def _reranker(
    label: str, pooler: Pooler, config: Config, spec: DecoderSpec, reader: TensorReader, activation: object
) -> Pooler:
    labels = config.get("id2label")
    count = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if count != 1 or spec.names.optional_prefix not in _CLASSIFIERS:
        raise ModelError(f"{label} is a classifier with {count} labels. A reranker is a BERT or RoBERTa with one.")
    activation = activation or (config.section("sentence_transformers") or config).get("activation_fn")
    last = _activation(label, activation or config.get("sbert_ce_default_activation_function", "Sigmoid"))
    dense, score = _CLASSIFIERS[spec.names.optional_prefix]
    steps = partial(_linear, reader, dense, np.tanh), partial(_linear, reader, score, last)
    return replace(pooler, task="rerank", mode="cls", steps=steps, normalizes=False)


def _activation(label: str, path: object) -> Step:
    if (name := str(path).rpartition(".")[2]) not in _ACTIVATIONS:
        raise ModelError(f"{label} names the activation {path!r}. infercore has: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def _linear(reader: TensorReader, name: str, activation: Step) -> Step:
    weight = reader.read(f"{name}.weight").astype(np.float32)
    bias = reader.read(f"{name}.bias").astype(np.float32) if f"{name}.bias" in reader else np.float32(0)
    # Not by BLAS, whose threads would go on spinning beside the engine's.
    return lambda x: activation(np.einsum("ni,oi->no", x, weight) + bias)
