"""Loads a model as the head of a cluster. It is imported only then, since gRPC is slow to load."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack

from infercore.cluster.head.head import Setup, open_head
from infercore.cluster.head.supervisor import Supervisor
from infercore.cluster.net import trust
from infercore.contract import Shard, Tokenizer
from infercore.llm.choosing import Placement
from infercore.llm.loaded import LoadedModel, read_small_files, tokenizer_of
from infercore.llm.options import Options
from infercore.models import Checkpoint
from infercore.runtime.intake import Intake
from infercore.runtime.stage import open_stage

logger = logging.getLogger(__name__)


def setup_of(placement: Placement, options: Options) -> Setup:
    return Setup(
        task=placement.task,
        model=placement.model,
        engine=next(iter(placement.engines), None),
        lending=options.lending,
        context_is_set=options.max_context is not None,
        peers=options.peers,
        discover=options.discover,
        trust=trust.from_environment(),
        strategy=placement.registry.strategy(options.strategy),
        split=options.split,
    )


async def load_cluster(
    placement: Placement, options: Options, resources: AsyncExitStack, watch: Callable[[Supervisor], None]
) -> LoadedModel:
    """Wait until the nodes can hold the model. `watch` is given what can say, meanwhile, how that is going."""
    defaults = await read_small_files(placement)
    tokenizer = await _tokenizer(placement, options, resources)
    head = await open_head(setup_of(placement, options), resources)
    logger.info("Looking for nodes to run %s.", head.title)
    supervisor = Supervisor(
        head,
        has_split=options.split is not None,
        max_queue=options.max_queue,
        recovery_timeout=options.recovery_timeout,
    )
    resources.push_async_callback(supervisor.close)
    watch(supervisor)
    return LoadedModel(
        model_id=head.task.model_id,
        model=placement.model,
        max_context=head.task.max_context,
        tokenizer=tokenizer,
        intake=Intake(tokenizer, defaults, placement.registry.logit_processors),
        driver=await supervisor.start(),
    )


async def _tokenizer(placement: Placement, options: Options, resources: AsyncExitStack) -> Tokenizer:
    """Text never waits for a node. A built-in model's tokenizer is its engine, so one layer is loaded for that."""
    if isinstance(placement.model, Checkpoint):
        return placement.tokenizer or placement.model.tokenizer
    spec, task = placement.engines[0], placement.task
    config, shard = options.lending.configure(spec, task), Shard(task.model_id, 0, 0, placement.n_layers)
    return tokenizer_of(placement, await open_stage(spec, config, shard, resources))
