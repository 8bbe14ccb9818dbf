"""Loads a model as the head node of a cluster. It is imported only then, since gRPC is slow to load."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from infercore.cluster.head.head import Head, Setup, open_heads
from infercore.cluster.head.launching import Launched
from infercore.cluster.head.replicas import Replicas
from infercore.cluster.head.supervisor import Supervisor
from infercore.cluster.net import trust
from infercore.contract import ConfigError, Shard, Tokenizer
from infercore.frontend.input_processor import InputProcessor
from infercore.llm.loaded import LoadedModel, read_small_files, tokenizer_of
from infercore.llm.options import Options
from infercore.llm.placement import Placement
from infercore.runtime.stage import open_stage

logger = logging.getLogger(__name__)


def setup_of(placement: Placement, options: Options) -> Setup:
    return Setup(
        model_config=placement.model_config,
        model=placement.model,
        engine=next(iter(placement.engines), None),
        device_config=options.device_config,
        context_is_set=options.max_context is not None,
        peers=options.peers,
        discover=options.discover,
        trust=trust.from_environment(),
        strategy=placement.registry.strategy(options.strategy),
        split=options.split,
        replicas=options.replicas,
    )


async def load_cluster(
    placement: Placement, options: Options, resources: AsyncExitStack, watch: Callable[[Replicas], None]
) -> LoadedModel:
    """Wait until the nodes can hold the model. `watch` is given what can say, meanwhile, how that is going."""
    defaults = await read_small_files(placement)
    tokenizer = await _tokenizer(placement, options, resources)
    watch(replicas := Replicas(options.replicas))
    if options.launcher is None:
        heads = await open_heads(setup_of(placement, options), resources)
    else:
        replicas.prelude = f"The {options.launcher} launcher is starting the nodes."
        heads = await _launch(placement, options, resources)
    logger.info("Looking for nodes to run %s.", heads[0].title)
    supervisors = [
        Supervisor(
            head,
            max_queue=options.max_queue,
            recovery_timeout=options.recovery_timeout,
            label=f"Replica {index}: " * (len(heads) > 1),
        )
        for index, head in enumerate(heads)
    ]
    resources.push_async_callback(replicas.close)
    return LoadedModel(
        model_id=placement.model_config.model_id,
        model=placement.model,
        max_context=placement.model_config.max_context,
        tokenizer=tokenizer,
        input_processor=InputProcessor(tokenizer, defaults, placement.registry),
        fleet=await replicas.start(supervisors),
    )


async def _launch(placement: Placement, options: Options, resources: AsyncExitStack) -> list[Head]:
    layers, nodes, split, token = placement.model.n_layers, options.nodes, options.split, trust.new_token()
    is_even = split is None and options.strategy is None and not placement.model.joined_layers
    if nodes > layers:
        raise ConfigError(f"{placement.model.id} has {layers} layers, which is too few for {nodes} nodes.")
    if is_even:  # the last stage has the LM head too, so it gets no odd layer
        split = [0, *(layers // nodes + (index < layers % nodes) for index in range(nodes))]
    settings = {
        "token": token,
        "engine": options.engine,
        "device": options.device,
        "threads": options.threads,
        "memory": options.device_config.memory,
        "engine_options": dict(options.engine_options),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    launched = Launched(placement.registry.launcher(options.launcher or ""), options.replicas, nodes)
    resources.push_async_callback(launched.close)
    peers = await launched.start(options.launcher_options, settings)
    setup = setup_of(placement, options)
    setup = replace(setup, engine=None, may_compute=False, peers=peers, trust=trust.Trust(token), split=split)
    launched.follow(heads := await open_heads(setup, resources))
    return heads


async def _tokenizer(placement: Placement, options: Options, resources: AsyncExitStack) -> Tokenizer:
    """Text never waits for a node. A built-in model's tokenizer is its engine, so one layer is loaded for that."""
    if (tokenizer := await placement.read_tokenizer()) is not None:
        return tokenizer
    spec, model = placement.engines[0], placement.model
    config = options.device_config.configure(spec, placement.model_config)
    shard = Shard(model.id, 0, 0, model.n_layers)
    return tokenizer_of(placement, await open_stage(spec, config, shard, resources))
