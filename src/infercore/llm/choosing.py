"""Decides which model runs on which engines, before any weights are read."""

import logging
from dataclasses import dataclass
from itertools import accumulate

from infercore.contract import ConfigError, EngineError, ModelError, ModelInfo, Shard
from infercore.llm.options import DEFAULT_MODEL, Options
from infercore.models import Checkpoint
from infercore.plugins import EngineSpec, Registry
from infercore.plugins.choice import Wishes, choose_engines
from infercore.runtime.lending import Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """`model` is a checkpoint, or the description of a model that an engine has built in.

    Attributes:
        engines: Those of this machine. The head of a cluster may have none.
    """

    task: Task
    model: Checkpoint | ModelInfo
    n_layers: int
    engines: tuple[EngineSpec, ...]
    registry: Registry

    def local_stages(self, options: Options) -> list[tuple[EngineSpec, Shard]]:
        """Return the stages of a model that runs wholly in this process."""
        counts, engines = options.split or [self.n_layers], self.engines
        if len(engines) not in (1, len(counts)):
            raise ConfigError(
                f"There are {len(engines)} engines for {len(counts)} stages. Give a split with one count for each."
            )
        return [
            (engines[index % len(engines)], Shard(self.task.model_id, end - count, end - 1, self.n_layers))
            for index, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True))
            if count
        ]


def place(model_id: str | None, options: Options) -> Placement:
    registry = options.registry or Registry.installed()
    registry.strategy(options.strategy)
    engines = _engines(registry, model_id, options)
    if model_id is None:
        model_id = next((name for engine in engines[:1] for name in engine.models), DEFAULT_MODEL)
    model = _open(model_id, engines, registry, options.random_weights)
    shape = model.spec if isinstance(model, Checkpoint) else model
    if (options.max_context or 0) > shape.context_length:
        raise ConfigError(
            f"max_context is {options.max_context}, but {model_id} has a context of {shape.context_length}."
        )
    if options.split is not None and sum(options.split) != shape.n_layers:
        raise ConfigError(f"The split has {sum(options.split)} layers, but {model_id} has {shape.n_layers}.")
    task = Task(
        model_id=model_id,
        checkpoint=model if isinstance(model, Checkpoint) else None,
        dtype=options.dtype,
        quantize=options.quantize or ("none" if options.dtype else None),
        max_context=options.max_context or shape.context_length,
        max_sequences=options.max_sequences,
    )
    return Placement(task, model, shape.n_layers, tuple(engines), registry)


def _engines(registry: Registry, model_id: str | None, options: Options) -> list[EngineSpec]:
    names = [options.engine] if isinstance(options.engine, str) else options.engine or []
    wishes = Wishes(
        device=options.device, dtype=options.dtype, quantize=options.quantize, options=options.engine_options
    )
    try:
        return choose_engines(registry, names, model_id, wishes)
    except EngineError as error:
        is_built_in = any(model_id in engine.models for engine in registry.engines.values())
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
