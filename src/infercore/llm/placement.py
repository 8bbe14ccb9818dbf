"""Decides which model runs on which engines, before any weights are read."""

import logging
import os
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from infercore.contract import ConfigError, EngineError, ModelError, ModelInfo, Shard, Tokenizer
from infercore.llm.options import DEFAULT_MODEL, Options
from infercore.llm.tokenizer import chosen_tokenizer
from infercore.models import Checkpoint
from infercore.plugins import EngineSpec, Registry
from infercore.plugins.choice import EngineRequirements, choose_engines
from infercore.plugins.configs import ModelConfig
from infercore.plugins.registry import EXTRAS, blamed_on

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """`model` is a checkpoint, or the description of a model that an engine has built in.

    Attributes:
        engines: Those of this machine. The head of a cluster may have none.
        tokenizer: The one to use, unless that is the model's own.
    """

    model_config: ModelConfig
    model: Checkpoint | ModelInfo
    n_layers: int
    engines: tuple[EngineSpec, ...]
    registry: Registry
    tokenizer: Tokenizer | None

    def local_stages(self, options: Options) -> list[tuple[EngineSpec, Shard]]:
        """Return the stages of a model that runs wholly in this process."""
        counts, engines = options.split or [self.n_layers], self.engines
        if len(engines) not in (1, len(counts)):
            raise ConfigError(
                f"There are {len(engines)} engines for {len(counts)} stages. Give a split with one count for each."
            )
        return [
            (engines[index % len(engines)], Shard(self.model_config.model_id, end - count, end - 1, self.n_layers))
            for index, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True))
            if count
        ]


def place(model_id: str | None, options: Options) -> Placement:
    registry = options.registry or Registry.installed()
    registry.strategy(options.strategy)
    if options.launcher is not None:
        registry.launcher(options.launcher)
    file = Path(os.path.expanduser(model_id or ""))
    owner = _engine_of_file(registry, file, options)
    engines = _engines(registry, model_id, options, owner)
    if model_id is None:
        model_id = next((name for engine in engines[:1] for name in engine.models), DEFAULT_MODEL)
    model: Checkpoint | ModelInfo
    if owner is None:
        model = _open(model_id, engines, registry, options.random_weights)
    else:
        with blamed_on(owner):
            model = owner.files[file.suffix.lower()](file, options.max_context)
    shape = model.spec if isinstance(model, Checkpoint) else model
    if (options.max_context or 0) > shape.context_length:
        raise ConfigError(
            f"max_context is {options.max_context}, but {model_id} has a context of {shape.context_length}."
        )
    if options.split is not None and sum(options.split) != shape.n_layers:
        raise ConfigError(f"The split has {sum(options.split)} layers, but {model_id} has {shape.n_layers}.")
    model_config = ModelConfig(
        model_id=model_id,
        checkpoint=model if isinstance(model, Checkpoint) else None,
        dtype=options.dtype,
        quantize=options.quantize or ("none" if options.dtype else None),
        max_context=options.max_context or shape.context_length,
        max_sequences=options.max_sequences,
    )
    return Placement(
        model_config,
        model,
        shape.n_layers,
        tuple(engines),
        registry,
        chosen_tokenizer(model, file if owner else None, options),
    )


def _engine_of_file(registry: Registry, file: Path, options: Options) -> EngineSpec | None:
    """Return the engine that runs such a file as a whole model, if it is one."""
    suffix = file.suffix.lower()
    if os.path.isdir(file) or not (
        owners := [engine for engine in registry.engines.values() if suffix in engine.files]
    ):
        if os.path.isfile(file) and suffix[1:] in EXTRAS:
            registry.engine(suffix[1:])  # if it is not installed, this says how to get it
        return None
    if not os.path.isfile(file):
        raise ModelError(f"There is no file {file}.")
    owner = next((engine for engine in owners if options.engine in (None, engine.name)), None)
    if owner is None or options.has_nodes or options.split is not None or options.random_weights:
        raise ConfigError(
            f"{file.name} runs as it is, on the {owners[0].name} engine, and as one stage in this process."
        )
    return owner


def _engines(registry: Registry, model_id: str | None, options: Options, owner: EngineSpec | None) -> list[EngineSpec]:
    named = options.engine if owner is None else owner.name
    names = [named] if isinstance(named, str) else named or []
    requirements = EngineRequirements(
        device=options.device, dtype=options.dtype, quantize=options.quantize, options=options.engine_options
    )
    is_built_in = any(
        model_id in engine.models or (model_id is None and engine.name in names and engine.models)
        for engine in registry.engines.values()
    )
    if options.launcher is not None and not is_built_in:  # the engine is the nodes', and need not be here
        return []
    try:
        return choose_engines(registry, names, model_id, requirements)
    except EngineError as error:
        if names or is_built_in or not options.has_nodes or (options.split and options.split[0]):
            raise
        logger.info("This machine will run no layers. %s", error)
        return []


def _open(model_id: str, engines: list[EngineSpec], registry: Registry, random_weights: bool) -> Checkpoint | ModelInfo:
    if engines and all(model_id in engine.models for engine in engines):
        if random_weights:
            raise ConfigError(f"{model_id} is built into its engine, and cannot have random weights.")
        return engines[0].models[model_id]
    for engine in engines:
        if not engine.reads_checkpoints:
            raise ModelError(f"The {engine.name} engine has no model {model_id!r}. It has: {', '.join(engine.models)}.")
    return Checkpoint(model_id, registry.families, random_weights=random_weights)
