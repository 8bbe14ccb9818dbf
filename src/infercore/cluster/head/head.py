"""The head node's parts, put together: its own engine, the roster of nodes, and the planner."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from infercore.cluster import tasks
from infercore.cluster.errors import LinkError
from infercore.cluster.head.local import Local, Means
from infercore.cluster.head.member import Member, rest_after
from infercore.cluster.head.planner import Brief, Planner
from infercore.cluster.head.roster import MAX_PEERS, Roster
from infercore.cluster.net.addresses import Address
from infercore.cluster.net.dialing import Dialer
from infercore.cluster.net.trust import Trust, require_token
from infercore.cluster.weights.weight_server import WeightServer
from infercore.cluster.wire import facts
from infercore.cluster.wire import node_pb2 as pb
from infercore.cluster.wire.jobs import bounds_of, encode_job
from infercore.cluster.worker import Worker
from infercore.contract import ConfigError, InfercoreError, UnavailableError
from infercore.models.checkpoint import largest_block
from infercore.models.model import Model
from infercore.partitioning import Strategy
from infercore.partitioning.groups import Grouping
from infercore.partitioning.portions import Portions
from infercore.plugins import EngineSpec
from infercore.plugins.configs import DeviceConfig, ModelConfig
from infercore.plugins.survey import Offer, estimate, survey
from infercore.runtime.stage import LOCAL

logger = logging.getLogger(__name__)

LEAST_TOKENS = 2048
"""Unless the user sets the context, a plan must be able to cache this much."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the user asked for.

    Attributes:
        engine: None on a head node that has none.
        context_is_set: Whether the user set the context, which a plan must then hold.
        peers: Are dealt out to the replicas in order.
        may_compute: Whether the head node is one of the first replica's machines.
    """

    model_config: ModelConfig
    model: Model
    engine: EngineSpec | None
    device_config: DeviceConfig
    context_is_set: bool
    peers: Sequence[str]
    discover: bool
    trust: Trust | None
    strategy: Strategy
    split: Sequence[int] | None
    tensor_parallel: int | None = None
    tensor_split: Sequence[int] | None = None
    replicas: int = 1
    may_compute: bool = True


@dataclass(kw_only=True)
class Head:
    """The head node as one replica sees it. `local` is its own member while it can take a stage, or else None.

    `local_fault` then says why.
    """

    model_config: ModelConfig
    context_is_set: bool
    has_split: bool
    may_compute: bool
    vocab_size: int
    roster: Roster
    planner: Planner
    local: Local | None = None
    local_fault: InfercoreError | None = None

    @property
    def title(self) -> str:
        """The model, with the precision of all its stages."""
        precision = (
            self.model_config.dtype if self.model_config.quantize in (None, "none") else self.model_config.quantize
        )
        return f"{self.model_config.model_id} at {precision}" if precision else self.model_config.model_id

    @property
    def members(self) -> list[Member]:
        return [*filter(None, [self.local]), *self.roster.members.values()]


async def open_heads(setup: Setup, resources: AsyncExitStack, *, looks_only: bool = False) -> list[Head]:
    """Begin to look for each replica's nodes, and return without waiting for any."""
    groups = _checked_peers(setup)
    model_config, offer = await _settle_precision(setup)
    model, greeting = setup.model, facts.greeting(socket.gethostname())
    weight_server = await asyncio.to_thread(WeightServer, model.checkpoint) if model.checkpoint else None
    job = await asyncio.to_thread(encode_job, greeting, model_config, model, weight_server)
    bounds = bounds_of(job, model, {})  # only outputs come back, and they have no sampler
    brief = Brief(
        model_id=model_config.model_id,
        n_layers=model.n_layers,
        activation_bytes=4 * (bounds.hidden_size or 1),
        max_context=model_config.max_context,
        least_tokens=model_config.max_context if setup.context_is_set else min(model_config.max_context, LEAST_TOKENS),
        strategy=setup.strategy,
        split=setup.split,
        grouping=_grouping(setup),
        joined_layers=model.joined_layers,
    )

    def open_head(addresses: list[Address], *, may_compute: bool) -> Head:
        own = pb.Job()  # a node works for one head, so to the nodes each replica is another
        own.CopyFrom(job)
        own.head.CopyFrom(facts.greeting(greeting.name))
        roster = Roster(Dialer(own.head, setup.trust), own, bounds, weight_server, looks_only=looks_only)
        head: Head = Head(
            model_config=model_config,
            context_is_set=setup.context_is_set,
            has_split=setup.split is not None,
            may_compute=may_compute,
            vocab_size=model.vocab_size,
            roster=roster,
            planner=Planner(brief, roster, lambda: head.local, setup.trust),
        )
        if may_compute and setup.engine is not None and offer is not None:
            worker = Worker(
                LOCAL, setup.engine, setup.device_config.configure(setup.engine, model_config), model.vocab_size
            )
            resources.push_async_callback(worker.close)
            means = Means(
                worker, partial(survey, setup.engine, model_config, setup.device_config), weight_server, setup.trust
            )
            resources.push_async_callback(tasks.stop, [asyncio.create_task(_keep_local(head, means, offer))])
        resources.push_async_callback(roster.close)
        roster.open(addresses, discover=setup.discover)
        return head

    heads = [open_head(group, may_compute=setup.may_compute and not index) for index, group in enumerate(groups)]
    await asyncio.sleep(0)  # for the local member to be there
    return heads


def _checked_peers(setup: Setup) -> list[list[Address]]:
    """Return each replica's peers. The first has the fewest, since it has the head node too."""
    addresses, replicas = [Address.parse(text) for text in setup.peers], setup.replicas
    if len(set(addresses)) < len(addresses) or len(addresses) > MAX_PEERS * replicas:
        raise ConfigError(f"Each peer may be given once, and there may be {MAX_PEERS} for each replica.")
    if setup.discover or not all(address.is_loopback for address in addresses):
        require_token(setup.trust)
    if len(addresses) < (needed := replicas - (setup.engine is not None)) and replicas > 1:
        raise ConfigError(f"{replicas} replicas need at least {needed} peers, and there are {len(addresses)}.")
    cuts = [len(addresses) * index // replicas for index in range(replicas + 1)]
    groups = [addresses[start:end] for start, end in pairwise(cuts)]
    if (size := setup.tensor_parallel or 1) > 1 and not setup.discover:
        _check_group_peers(setup, size, groups)
    elif setup.split is not None and not setup.discover and len(setup.split) > 1 + len(groups[0]):
        raise ConfigError(
            f"The split has {len(setup.split)} counts, for this machine and {len(groups[0])} peers. "
            "Give one for this machine, which may be 0, and then one for each --peer of one replica."
        )
    return groups


def _check_group_peers(setup: Setup, size: int, peers: list[list[Address]]) -> None:
    """`peers` has each replica's."""
    split = setup.split or ()
    computes = setup.may_compute and setup.engine is not None and (not split or split[0] > 0)
    fewest = min(len(own) + (computes and not index) for index, own in enumerate(peers))
    if fewest < size:
        raise ConfigError(
            f"--tensor-parallel {size} needs {size} machines{' for each replica' * (len(peers) > 1)}, and there "
            f"{'is' if fewest == 1 else 'are'} {fewest}. Give more with --peer."
        )
    if len(split) - (not computes) > (groups := -(-fewest // size)):
        raise ConfigError(
            f"The split has {len(split)} counts, and the machines make {groups} group{'s' * (groups > 1)} of {size}. "
            "Give one count for each group, after a 0 if this machine is in none."
        )


def _grouping(setup: Setup) -> Grouping:
    model, shares = setup.model, tuple(setup.tensor_split or ())
    if (checkpoint := model.checkpoint) is None:
        portions = Portions(model.n_layers)
    else:
        portions = Portions(model.n_layers, checkpoint.spec, largest_block(checkpoint))
    return Grouping(
        portions=portions,
        vocab_size=model.vocab_size,
        max_size=model.max_group_size,
        size=setup.tensor_parallel,
        shares=shares,
    )


async def _settle_precision(setup: Setup) -> tuple[ModelConfig, Offer | None]:
    """Give every stage the precision that the head node's device would have alone. Return that, and its offer.

    A quantised checkpoint needs none: by default every engine computes with its weights as they are.
    """
    model_config, engine, device_config = setup.model_config, setup.engine, setup.device_config

    checkpoint = model_config.checkpoint
    if checkpoint and model_config.dtype is None and (model_config.quantize or not checkpoint.block_formats):
        costs = None if engine is None else await estimate(engine, device_config.configure(engine, model_config))
        is_cpu = (costs.device if costs else device_config.device or "cpu") == "cpu"
        has_int8 = engine is None or "int8" in engine.quantizations
        model_config = replace(
            model_config, quantize=model_config.quantize or ("int8" if is_cpu and has_int8 else "none")
        )
        if model_config.quantize == "none" and is_cpu and (engine is None or "float32" in engine.dtypes):
            model_config = replace(model_config, dtype="float32")
    return model_config, None if engine is None else await survey(engine, model_config, device_config)


async def _keep_local(head: Head, means: Means, offer: Offer) -> None:
    def on_end(member: Member) -> None:
        head.local, head.local_fault = None, member.fault
        head.roster.changed.set()
        head.roster.report(member)
        ended.set()

    faults = 0
    while True:
        ended = asyncio.Event()
        head.local = Local(means, offer, on_end)
        head.roster.changed.set()
        await ended.wait()
        is_away = isinstance(head.local_fault, LinkError | UnavailableError)  # its server, which is no fault
        await asyncio.sleep(rest_after(1 if is_away else (faults := faults + 1)))
        logger.warning("This machine could not run its stage, and will try again. %s", head.local_fault)
        await means.worker.unload()  # this also waits for an engine that hangs
