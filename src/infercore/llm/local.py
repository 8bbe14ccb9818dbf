"""Loads every stage in this process, and puts a scheduler in front of them."""

import asyncio
import logging
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from infercore.contract import ConfigError, Shard
from infercore.engine import EngineConfig, machine
from infercore.frontend.input_processor import InputProcessor
from infercore.frontend.pooling import PoolingProcessor
from infercore.llm.disk_cache import disk_driver, open_folder
from infercore.llm.loaded import LoadedModel, read_small_files, tokenizer_of
from infercore.llm.options import Options
from infercore.llm.placement import Placement
from infercore.runtime.delegation import Delegate
from infercore.runtime.driver import Driver
from infercore.runtime.fleet import Fleet
from infercore.runtime.pipeline import LocalPipeline, limits_of
from infercore.runtime.stage import open_stage

logger = logging.getLogger(__name__)


async def load(placement: Placement, options: Options, resources: AsyncExitStack) -> LoadedModel:
    """Load a model. Closing `resources` frees it, or whatever part of it had been loaded before an error."""
    model_config, device_config, wanted = placement.model_config, options.device_config, placement.local_stages(options)
    defaults, folder = await read_small_files(placement), await open_folder(options)
    # All are configured before any is loaded, so that they divide the same free memory.
    configs = [_share_of(device_config.configure(spec, model_config), shard) for spec, shard in wanted]
    stages = []
    for (spec, shard), config in zip(wanted, configs, strict=True):
        if options.random_weights:
            config = replace(config, cache_dir=scratch_folder(resources))
        stages.append(await open_stage(spec, config, shard, resources))
    limits = limits_of(stages, model_config.max_context, model_config.max_sequences, options.max_queue)
    context_length = min(model_config.max_context, limits.kv_tokens)
    if context_length < model_config.max_context:
        if options.max_context is not None:
            raise ConfigError(f"max_context is {options.max_context}, but the memory holds {context_length} tokens.")
        logger.warning(
            "The memory holds a context of %d tokens, not the model's %d.", context_length, model_config.max_context
        )
    for stage in stages:
        details = filter(None, (stage.capabilities.device, stage.capabilities.precision, f"context {context_length}"))
        logger.info("%s on the %s: %s", model_config.model_id, stage, ", ".join(details))
    tokenizer = tokenizer_of(placement, stages[0])
    pipeline = LocalPipeline(stages, tokenizer.vocab_size)
    if folder is None:
        driver = (Driver if stages[0].capabilities.generates is None else Delegate)(pipeline, limits)
    else:
        driver = await disk_driver(pipeline, limits, folder, model_config)
    resources.push_async_callback(driver.close)
    (fleet := Fleet()).add(driver)
    pooling = None
    if (checkpoint := model_config.checkpoint) is not None and checkpoint.pooler is not None:
        sizes = checkpoint.spec.hidden_size, checkpoint.spec.token_types
        pooling = await asyncio.to_thread(PoolingProcessor, checkpoint.pooler, tokenizer, *sizes)
    return LoadedModel(
        model_id=model_config.model_id,
        model=placement.model,
        max_context=model_config.max_context,
        tokenizer=tokenizer,
        input_processor=InputProcessor(tokenizer, defaults, placement.registry),
        fleet=fleet,
        pooling=pooling,
    )


def _share_of(config: EngineConfig, shard: Shard) -> EngineConfig:
    """Give a stage the part of the memory that its layers have of the parameters."""
    spec = config.checkpoint.spec if config.checkpoint else None
    sizes = [layer.parameters for layer in spec.layers] if spec else [1] * shard.n_layers
    own = sum(sizes[index] for index in shard.layers)
    share = own / sum(sizes)
    return replace(
        config,
        memory=None if config.memory is None else int(config.memory * share),
        free_memory=int(config.free_memory * share),
        device_share=own / sum(sizes[shard.start_layer :]),
    )


def scratch_folder(resources: AsyncExitStack) -> Path:
    # Nothing made from random weights is worth keeping. The system's temporary folder may be too small.
    (folder := machine.cache_dir()).mkdir(parents=True, exist_ok=True)
    return Path(resources.enter_context(TemporaryDirectory(prefix="random-", dir=folder, ignore_cleanup_errors=True)))
