"""Loads the stages of a placement, and puts a scheduler in front of them."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from infercore.contract import (
    Capabilities,
    ConfigError,
    EngineError,
    InfercoreError,
    ModelInfo,
    SamplingParams,
    Shard,
    Tokenizer,
)
from infercore.engine import EngineConfig
from infercore.engine.sizes import parse_size
from infercore.llm import machine
from infercore.llm.choosing import Placement, place
from infercore.llm.options import Options
from infercore.models import Checkpoint
from infercore.plugins import EngineSpec
from infercore.runtime.driver import Driver
from infercore.runtime.pipeline import Pipeline, Stage
from infercore.runtime.scheduler import Limits, Scheduler
from infercore.sampling.defaults import read_defaults
from infercore.text.borrowed import EngineTokenizer
from infercore.text.template import ChatTemplate

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """Everything that a request needs."""

    model_id: str
    context_length: int
    has_logits: bool
    tokenizer: Tokenizer
    defaults: SamplingParams
    driver: Driver


async def load(model_id: str | None, options: Options, resources: AsyncExitStack) -> LoadedModel:
    """Load a model. Closing `resources` frees it, or whatever part of it had been loaded before an error."""
    memory = parse_size(options.memory) if isinstance(options.memory, str) else options.memory
    placement = await asyncio.to_thread(place, model_id, options)
    model = placement.model
    defaults = SamplingParams()
    if isinstance(model, Checkpoint):  # a fault in the small files shows before any long download
        await asyncio.to_thread(lambda: model.tokenizer)
        defaults = read_defaults(model.generation_config)
    free_memory = machine.free_memory()
    cache_dir = _cache_dir(options, resources)
    stages = []
    for spec, shard in placement.stages:
        config = _engine_config(placement, spec, shard, options, memory, free_memory, cache_dir)
        with _blamed_on(spec):
            engine = spec.create(config)
            resources.push_async_callback(engine.close)
            capabilities = await engine.load(shard)
        if not isinstance(capabilities, Capabilities):
            raise EngineError(f"The {spec.name} engine's load must return Capabilities, not {capabilities!r}.")
        stages.append(Stage(engine=engine, engine_name=spec.name, shard=shard, capabilities=capabilities))
    limits = _limits(stages, placement.context_length, options)
    context_length = min(placement.context_length, limits.kv_tokens)
    if context_length < placement.context_length:
        if options.max_context is not None:
            raise ConfigError(f"max_context is {options.max_context}, but the memory holds {context_length} tokens.")
        logger.warning(
            "The memory holds a context of %d tokens, not the model's %d.", context_length, placement.context_length
        )
    for stage in stages:
        details = filter(None, (stage.capabilities.device, stage.capabilities.precision, f"context {context_length}"))
        logger.info("%s on the %s: %s", placement.model_id, stage, ", ".join(details))
    tokenizer = _tokenizer(model, stages[0])
    driver = Driver(Scheduler(limits), Pipeline(stages, tokenizer.vocab_size))
    resources.push_async_callback(driver.close)
    return LoadedModel(
        model_id=placement.model_id,
        context_length=context_length,
        has_logits=stages[-1].capabilities.logits and (isinstance(model, Checkpoint) or model.has_logits),
        tokenizer=tokenizer,
        defaults=defaults,
        driver=driver,
    )


def _cache_dir(options: Options, resources: AsyncExitStack) -> Path:
    folder = machine.cache_dir()
    if not options.random_weights:
        return folder
    # Nothing made from random weights is worth keeping. The system's temporary folder may be too small.
    folder.mkdir(parents=True, exist_ok=True)
    return Path(resources.enter_context(TemporaryDirectory(prefix="random-", dir=folder, ignore_cleanup_errors=True)))


def _engine_config(
    placement: Placement,
    spec: EngineSpec,
    shard: Shard,
    options: Options,
    memory: int | None,
    free_memory: int,
    cache_dir: Path,
) -> EngineConfig:
    share = shard.get_layer_count() / shard.n_layers
    return EngineConfig(
        model_id=placement.model_id,
        checkpoint=placement.model if isinstance(placement.model, Checkpoint) else None,
        device=options.device,
        dtype=options.dtype,
        quantize=options.quantize or ("none" if options.dtype else None),
        threads=options.threads or machine.default_threads(),
        memory=None if memory is None else int(memory * share),
        free_memory=int(free_memory * share),
        device_share=shard.get_layer_count() / (shard.n_layers - shard.start_layer),
        max_context=placement.context_length,
        max_sequences=options.max_sequences,
        cache_dir=cache_dir / spec.name,
        options={name: str(value) for name, value in options.engine_options.items() if name in spec.options},
    )


def _limits(stages: list[Stage], context_length: int, options: Options) -> Limits:
    able = [stage.capabilities for stage in stages]
    return Limits(
        kv_tokens=min(each.kv_tokens or context_length * options.max_sequences for each in able),
        max_sequences=min(options.max_sequences, *(each.max_sequences or options.max_sequences for each in able)),
        max_queue=options.max_queue,
        prefill_chunk=min(each.prefill_chunk for each in able),
        fork=all(each.fork for each in able),
        depth=len(stages),
    )


def _tokenizer(model: Checkpoint | ModelInfo, first: Stage) -> Tokenizer:
    if isinstance(model, ModelInfo):
        return EngineTokenizer(
            engine=first.engine,
            shard=first.shard,
            vocab_size=model.vocab_size,
            eos_token_ids=frozenset(model.eos_token_ids),
            template=ChatTemplate(model.chat_template).render,
        )
    own = model.tokenizer
    if first.capabilities.reads_checkpoint:
        return own
    return EngineTokenizer(
        engine=first.engine,
        shard=first.shard,
        vocab_size=own.vocab_size,
        eos_token_ids=own.eos_token_ids,
        template=own.render_chat,
        bos_token_id=own.bos_token_id,
    )


@contextmanager
def _blamed_on(spec: EngineSpec) -> Iterator[None]:
    try:
        yield
    except InfercoreError:
        raise
    except MemoryError as error:
        raise ConfigError("The memory ran out while loading. Choose a lower precision or a smaller model.") from error
    except Exception as error:
        raise EngineError(f"The {spec.name} engine failed to load: {type(error).__name__}: {error}") from error
