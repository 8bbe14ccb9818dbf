"""Decides which model runs on which engines, before any weights are read."""

from dataclasses import dataclass
from itertools import accumulate

from infercore.contract import ConfigError, ModelError, ModelInfo, Shard
from infercore.llm.options import DEFAULT_MODEL, Options
from infercore.models import Checkpoint
from infercore.plugins import EngineSpec, Registry
from infercore.plugins.registry import usable_devices


@dataclass(frozen=True)
class Placement:
    """`model` is a checkpoint, or the description of a model that an engine has built in."""

    model_id: str
    model: Checkpoint | ModelInfo
    context_length: int
    stages: tuple[tuple[EngineSpec, Shard], ...]


def place(model_id: str | None, options: Options) -> Placement:
    registry = options.registry or Registry.installed()
    names = [options.engine] if isinstance(options.engine, str) else options.engine
    engines = [registry.engine(name) for name in names or ()] or [
        registry.best_engine(model_id, device=options.device, dtype=options.dtype, quantize=options.quantize)
    ]
    options.check_against(engines)
    for engine in engines:
        devices = usable_devices(engine)
        if options.device is not None and options.device.partition(":")[0] not in devices:
            raise ConfigError(
                f"The {engine.name} engine has no device {options.device!r} here. It has: {', '.join(devices)}."
            )
    if model_id is None:
        model_id = next(iter(engines[0].models), DEFAULT_MODEL)
    model = _open(model_id, engines, registry, options.random_weights)
    shape = model.spec if isinstance(model, Checkpoint) else model
    if (options.max_context or 0) > shape.context_length:
        raise ConfigError(
            f"max_context is {options.max_context}, but {model_id} has a context of {shape.context_length}."
        )
    counts = [shape.n_layers] if options.split is None else options.split
    if sum(counts) != shape.n_layers:
        raise ConfigError(f"The split has {sum(counts)} layers, but {model_id} has {shape.n_layers}.")
    if len(engines) not in (1, len(counts)):
        raise ConfigError(
            f"There are {len(engines)} engines for {len(counts)} stages. Give a split with one count for each."
        )
    stages = tuple(
        (engines[index % len(engines)], Shard(model_id, end - count, end - 1, shape.n_layers))
        for index, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True))
        if count
    )
    return Placement(model_id, model, options.max_context or shape.context_length, stages)


def _open(model_id: str, engines: list[EngineSpec], registry: Registry, random_weights: bool) -> Checkpoint | ModelInfo:
    if all(model_id in engine.models for engine in engines):
        if random_weights:
            raise ConfigError(f"{model_id} is built into its engine, and cannot have random weights.")
        return engines[0].models[model_id]
    for engine in engines:
        if not engine.reads_checkpoints:
            raise ModelError(f"The {engine.name} engine has no model {model_id!r}. It has: {', '.join(engine.models)}.")
    return Checkpoint(model_id, registry.families, random_weights=random_weights)
