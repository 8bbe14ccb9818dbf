"""Sets up the prefix cache on disk, for stages in this process."""

import asyncio
import logging
import os
from pathlib import Path

from infercore.contract import ConfigError
from infercore.engine.sizes import format_size
from infercore.llm.options import Options
from infercore.plugins.configs import ModelConfig
from infercore.runtime.disk.driver import DiskDriver
from infercore.runtime.disk.folder import PrefixFolder
from infercore.runtime.pipeline import LocalPipeline
from infercore.runtime.plan import Limits

logger = logging.getLogger(__name__)


async def open_folder(options: Options) -> PrefixFolder | None:
    if options.prefix_cache_dir is None:
        return None
    path = Path(os.path.expanduser(options.prefix_cache_dir)).absolute()  # noqa: ASYNC240
    return await asyncio.to_thread(PrefixFolder, path, options.prefix_cache_bytes)


async def disk_driver(pipeline: LocalPipeline, limits: Limits, folder: PrefixFolder, model: ModelConfig) -> DiskDriver:
    for stage in pipeline.stages:
        if stage.capabilities.cache_format is None or not stage.capabilities.fork:
            raise ConfigError(
                f"The {stage.engine_name} engine cannot export its cache, which --prefix-cache-dir needs. "
                "Leave that out, or use the native or the torch engine."
            )
    weights = await asyncio.to_thread(lambda: model.checkpoint.revision if model.checkpoint else model.model_id)
    if model.checkpoint and model.checkpoint.spec.long_context:  # its cached keys depend on which RoPE is in use
        weights += f" {model.checkpoint.spec.context_length}"
    logger.info("Long prompts are cached in %s, up to %s.", folder.path, format_size(folder.limit))
    return DiskDriver(pipeline, limits, folder, weights)
