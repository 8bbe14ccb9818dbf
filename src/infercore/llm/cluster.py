"""Loads a model as the head node of a cluster. It is imported only then, since gRPC is slow to load."""

import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from infercore.cluster.head.head import Setup, open_heads
from infercore.cluster.head.launching import Launched
from infercore.cluster.head.preview import preview
from infercore.cluster.head.replicas import Replicas
from infercore.cluster.head.supervisor import Supervisor
from infercore.cluster.net import trust
from infercore.contract import ConfigError, Shard, Tokenizer
from infercore.frontend.input_processor import InputProcessor
from infercore.llm.device_nodes import devices_from, launcher_of
from infercore.llm.loaded import LoadedModel, read_small_files, tokenizer_of
from infercore.llm.options import Options
from infercore.llm.placement import Placement
from infercore.plugins.registry import usable_devices
from infercore.runtime.stage import open_stage

logger = logging.getLogger(__name__)


def _setup_of(placement: Placement, options: Options) -> Setup:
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
        tensor_parallel=options.tensor_parallel,
        tensor_split=options.tensor_split,
        replicas=options.replicas,
    )


async def load_cluster(
    placement: Placement, options: Options, resources: AsyncExitStack, watch: Callable[[Replicas], None]
) -> LoadedModel:
    """Wait until the nodes can hold the model. `watch` is given what can say, meanwhile, how that is going."""
    defaults = await read_small_files(placement)
    tokenizer = await _tokenizer(placement, options, resources)
    watch(replicas := Replicas(options.replicas))
    if options.launcher is not None:
        replicas.prelude = f"The {options.launcher} launcher is starting the nodes."
    setup, launched = await _with_nodes(placement, options, resources)
    heads = await open_heads(setup, resources)
    if launched is not None:
        launched.follow(heads)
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


async def describe_plan(placement: Placement, options: Options) -> str:
    async with AsyncExitStack() as resources:
        setup, _ = await _with_nodes(placement, options, resources)
        return await preview(setup)


async def _with_nodes(
    placement: Placement, options: Options, resources: AsyncExitStack
) -> tuple[Setup, Launched | None]:
    """Start the nodes, where they are this process's to start."""
    setup = _setup_of(placement, options)
    if options.launcher is not None:
        return await _launch(setup, placement, options, resources)
    if options.group_size > 1 and not options.has_other_machines:
        return await _start_on_devices(setup, options, resources)
    return setup, None


async def _launch(
    setup: Setup, placement: Placement, options: Options, resources: AsyncExitStack
) -> tuple[Setup, Launched]:
    layers, stages, split = placement.model.n_layers, options.launched_stages, options.split
    is_even = split is None and options.strategy is None and not placement.model.joined_layers
    if stages > layers:
        raise ConfigError(f"{placement.model.id} has {layers} layers, which is too few for {options.nodes} nodes.")
    if is_even:  # the last stage has the LM head too, so it gets no odd layer
        split = [0, *(layers // stages + (index < layers % stages) for index in range(stages))]
    launcher, nodes = placement.registry.launcher(options.launcher or ""), max(options.nodes, options.group_size)
    setup = replace(setup, engine=None, may_compute=False, split=split)
    return await _start(setup, Launched(launcher, options.replicas, nodes), options, resources)


async def _start_on_devices(setup: Setup, options: Options, resources: AsyncExitStack) -> tuple[Setup, Launched]:
    """This process is the first member. Its threads, and on the CPU its memory, are divided among them all."""
    assert setup.engine is not None
    size, own, model = options.group_size, setup.device_config, setup.model_config
    first, *others = devices_from(own.device or usable_devices(setup.engine)[0], size)
    memory = own.memory and own.memory // (size if first == "cpu" else 1)
    options = replace(
        options, engine=setup.engine.name, device=first, threads=max(own.threads // size, 1), memory=memory
    )
    trial = {"model": model.model_id, "dtype": model.dtype, "quantize": model.quantize, "pooling": options.pooling}
    launched = Launched(launcher_of(others, trial | {"engine_options": dict(own.engine_options)}), 1, size - 1)
    is_as_stored = options.lora is None and options.pooling is None  # so the nodes can read it where it lies
    setup = replace(setup, device_config=options.device_config)
    return await _start(setup, launched, options, resources, model=model.model_id if is_as_stored else None)


async def _start(
    setup: Setup, launched: Launched, options: Options, resources: AsyncExitStack, model: str | None = None
) -> tuple[Setup, Launched]:
    token = trust.new_token()
    settings = {
        "token": token,
        "model": model,
        "engine": options.engine,
        "device": options.device,
        "threads": options.threads,
        "memory": options.device_config.memory,
        "engine_options": dict(options.engine_options),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    resources.push_async_callback(launched.close)
    peers = await launched.start(options.launcher_options, settings)
    return replace(setup, peers=peers, trust=trust.Trust(token)), launched


async def _tokenizer(placement: Placement, options: Options, resources: AsyncExitStack) -> Tokenizer:
    """Text never waits for a node. A built-in model's tokenizer is its engine, so one layer is loaded for that."""
    if (tokenizer := await placement.read_tokenizer()) is not None:
        return tokenizer
    spec, model = placement.engines[0], placement.model
    config = options.device_config.configure(spec, placement.model_config)
    shard = Shard(model.id, 0, 0, model.n_layers)
    return tokenizer_of(placement, await open_stage(spec, config, shard, resources))
