"""Decides which model runs on which engines, before any weights are read."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

from infercore.contract import ConfigError, EngineError, ModelError, Shard, Tokenizer
from infercore.llm.options import DEFAULT_MODEL, Options
from infercore.llm.tokenizer import chosen_tokenizer
from infercore.models.model import CheckpointModel, EngineModel, Model
from infercore.models.slices import fault_in_group
from infercore.models.spec import fault_in_cuts
from infercore.plugins import EngineSpec, Registry
from infercore.plugins.choice import EngineRequirements, EngineSelector
from infercore.plugins.configs import ModelConfig
from infercore.plugins.registry import EXTRAS, blamed_on

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """A model, and the engines that are to run it.

    Attributes:
        engines: Those of this machine. A head node may have none.
        tokenizer: The one to use, unless that is the model's own.
    """

    model_config: ModelConfig
    model: Model
    engines: tuple[EngineSpec, ...]
    registry: Registry
    tokenizer: Tokenizer | None

    async def read_tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer, unless only a loaded engine has it."""
        return self.tokenizer or await asyncio.to_thread(lambda: self.model.tokenizer)

    def local_stages(self, options: Options) -> list[tuple[EngineSpec, Shard]]:
        """Return the stages of a model that runs wholly in this process."""
        counts, engines = options.split or [self.model.n_layers], self.engines
        if len(engines) not in (1, len(counts)):
            raise ConfigError(
                f"There are {len(engines)} engines for {len(counts)} stages. Give a split with one count for each."
            )
        return [
            (engines[index % len(engines)], Shard(self.model.id, end - count, end - 1, self.model.n_layers))
            for index, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True))
            if count
        ]


def place(model_id: str | None, options: Options, *, dry_run: bool = False, may_be_shorter: bool = False) -> Placement:
    """Check the options, read the model's spec, and then choose engines that have its features.

    A model that is not the main one `may_be_shorter` than `max_context`.
    """
    registry = options.registry or Registry.installed()
    registry.strategy(options.strategy)
    if options.launcher is not None:
        registry.launcher(options.launcher)
    file = Path(os.path.expanduser(model_id or ""))
    owner = _engine_of_file(registry, file, options)
    selector = _selector(registry, options, owner)
    likely = _local_engines(selector, model_id, options, partial(selector.likely, model_id))
    if model_id is None:
        model_id = next((name for engine in likely[:1] for name in engine.models), DEFAULT_MODEL)
    if owner is None:
        model = _open(model_id, likely, registry, options, dry_run).for_context(options.max_context or 0)
    else:
        with blamed_on(owner):
            model = EngineModel(model_id, owner.files[file.suffix.lower()](file, options.max_context), file)
    _check_task(model, options)
    engines = _local_engines(selector, model_id, options, partial(selector.choose, model)) if likely else []
    _check_group(model, engines, options)
    for engine in engines:
        if options.lora is not None and not engine.reads_weights:
            raise ConfigError(f"The {engine.name} engine reads no weights, so --lora has none to merge into.")
    if (options.max_context or 0) > model.context_length and not may_be_shorter:
        raise ConfigError(
            f"max_context is {options.max_context}, but {model_id} has a context of {model.context_length}."
        )
    if options.max_context is None and model.checkpoint and (longer := model.checkpoint.spec.long_context):
        logger.info("The context is %d tokens. --max-context can raise it to %d.", model.context_length, longer.length)
    if options.split is not None and sum(options.split) != model.n_layers:
        raise ConfigError(f"The split has {sum(options.split)} layers, but {model_id} has {model.n_layers}.")
    if fault := fault_in_cuts(accumulate(options.split or ()), model.joined_layers):
        raise ConfigError(f"{fault} Change the split.")
    usual = model.context_length if model.pooler is None else model.pooler.max_length
    is_quantised = model.checkpoint is not None and model.checkpoint.block_formats
    model_config = ModelConfig(
        model_id=model_id,
        checkpoint=model.checkpoint,
        dtype=options.dtype,
        quantize=options.quantize or ("none" if options.dtype and not is_quantised else None),
        kv_cache=options.kv_cache,
        max_context=min(options.max_context or usual, model.context_length),
        max_sequences=options.max_sequences,
    )
    tokenizer = chosen_tokenizer(model, options, is_file=owner is not None)
    return Placement(model_config, model, tuple(engines), registry, tokenizer)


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


def _selector(registry: Registry, options: Options, owner: EngineSpec | None) -> EngineSelector:
    named = options.engine if owner is None else owner.name
    requirements = EngineRequirements(
        device=options.device,
        dtype=options.dtype,
        quantize=options.quantize,
        kv_cache=options.kv_cache,
        options=options.engine_options,
        tensor_parallel=options.group_size > 1,
    )
    return EngineSelector(registry, [named] if isinstance(named, str) else named or [], requirements)


def _local_engines(
    selector: EngineSelector, model_id: str | None, options: Options, select: Callable[[], list[EngineSpec]]
) -> list[EngineSpec]:
    """Return what `select` does, or none if this is a head node that can leave all the layers to other nodes."""
    is_built_in = any(
        model_id in engine.models or (model_id is None and engine.name in selector.names and engine.models)
        for engine in selector.registry.engines.values()
    )
    if options.launcher is not None and not is_built_in:  # the engine is the nodes', and need not be here
        return []
    try:
        return select()
    except (EngineError, ModelError) as error:
        if selector.names or is_built_in or not options.has_other_machines or (options.split and options.split[0]):
            raise
        logger.info("This machine will run no layers. %s", error)
        return []


def _check_task(model: Model, options: Options) -> None:
    if model.checkpoint is None and (options.lora is not None or options.pooling not in (None, "none")):
        raise ConfigError(f"--lora and --pooling need a checkpoint, and {model.id} is its engine's own.")
    if model.pooler is not None and options.has_nodes:
        raise ConfigError(
            f"{model.id} is a model to {model.task} with, and runs on one machine. Beside a cluster, use --add-model."
        )
    if model.pooler is not None and not (options.draft_model is None and options.prefix_cache_dir is None):
        raise ConfigError(f"{model.id} does not generate, so it takes no --draft-model or --prefix-cache-dir.")


def _check_group(model: Model, engines: list[EngineSpec], options: Options) -> None:
    if (size := options.group_size) > model.max_group_size:
        fault = model.checkpoint and fault_in_group(model.checkpoint.spec, size)
        raise ConfigError(fault or f"The layers of {model.id} cannot be shared by {size}. Lower --tensor-parallel.")
    if size > 1 and os.name != "posix":
        raise ConfigError("Tensor parallelism needs Linux or macOS. Leave out --tensor-parallel.")
    if size > 1 and not options.has_other_machines and engines[0].tensor_parallel != "devices":
        raise ConfigError(
            f"On the {engines[0].name} engine, --tensor-parallel {size} needs {size} machines. Give the others with "
            "--peer or --discover. On one machine, --threads uses its cores, and --engine torch its GPUs."
        )


def _open(model_id: str, engines: list[EngineSpec], registry: Registry, options: Options, dry_run: bool) -> Model:
    if engines and all(model_id in engine.models for engine in engines):
        if options.random_weights:
            raise ConfigError(f"{model_id} is built into its engine, and cannot have random weights.")
        return EngineModel(model_id, engines[0].models[model_id])
    for engine in engines:
        if not engine.reads_checkpoints:
            raise ModelError(f"The {engine.name} engine has no model {model_id!r}. It has: {', '.join(engine.models)}.")
    checkpoint = registry.checkpoint(
        model_id,
        random_weights=options.random_weights,
        dry_run=dry_run,
        pooling=options.pooling,
        lora=None if options.lora is None else os.fspath(options.lora),
    )
    return CheckpointModel(model_id, checkpoint)
