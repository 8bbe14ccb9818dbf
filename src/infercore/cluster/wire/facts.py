"""What machines say of themselves, as messages."""

import math
import secrets
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from google.protobuf.message import Message

import infercore
from infercore.cluster.errors import NodeError, plain
from infercore.cluster.wire import node_pb2 as pb
from infercore.contract import CacheLayout, Capabilities, Costs, LayerCosts, MemoryPool
from infercore.partitioning import Link
from infercore.plugins.survey import Offer

PROTOCOL = 6
"""Machines work together only if they have the same."""

SESSION_KEY = "infercore-session"

_LOCAL_ONLY = ("whole_prompts", "generates", "cache_format")  # capabilities whose calls do not cross the wire


def greeting(name: str) -> pb.Greeting:
    """Make this process's greeting. Its id is drawn here, so that copies of one disk are told apart."""
    return pb.Greeting(protocol=PROTOCOL, version=infercore.__version__, id=secrets.token_hex(8), name=name)


def check_protocol(caller: pb.Greeting, node: pb.Greeting) -> None:
    if caller.protocol != node.protocol:
        raise NodeError(
            f"The node speaks protocol {node.protocol} (infercore {plain(node.version)}), and its caller protocol "
            f"{caller.protocol} (infercore {plain(caller.version)}). Install the same version on both."
        )


def encode_offer(offer: Offer) -> pb.Offer:
    costs = pb.Costs(**asdict(offer.costs))
    return pb.Offer(
        engine=offer.engine,
        memory=offer.memory,
        bandwidth=offer.bandwidth,
        costs=costs,
        tensor_parallel=offer.tensor_parallel,
    )


def decode_offer(offer: pb.Offer, n_layers: int) -> Offer:
    if not (1 <= offer.bandwidth < math.inf and offer.costs.layer_bytes > 0):
        raise NodeError("It made an offer with no speed or no size.")
    if len(offer.costs.layers) not in (0, n_layers):
        raise NodeError(f"It made an offer for {len(offer.costs.layers)} layers, not {n_layers}.")
    layers = tuple(LayerCosts(**{"weight_bytes": 0} | _fields(layer)) for layer in offer.costs.layers)
    tied_bytes = min(offer.costs.tied_bytes, offer.costs.first_bytes)
    costs = replace(Costs(**_fields(offer.costs)), tied_bytes=tied_bytes, layers=layers)
    return Offer(
        engine=plain(offer.engine),
        memory=offer.memory,
        bandwidth=offer.bandwidth,
        costs=costs,
        tensor_parallel=offer.tensor_parallel or None,
    )


def encode_capabilities(capabilities: Capabilities, installed: Collection[str]) -> pb.Capabilities:
    """`installed` names this node's logit processors."""
    if capabilities.logit_processors is None:
        capabilities = replace(capabilities, logit_processors=tuple(installed))
    return pb.Capabilities(**{name: value for name, value in asdict(capabilities).items() if name not in _LOCAL_ONLY})


def decode_capabilities(capabilities: pb.Capabilities) -> Capabilities:
    pools = tuple(MemoryPool(**{"capacity": 0} | _fields(pool)) for pool in capabilities.cache.pools)
    cache = replace(
        CacheLayout(**_fields(capabilities.cache)), block_size=capabilities.cache.block_size or 1, pools=pools
    )
    processors = tuple(capabilities.logit_processors)
    return replace(Capabilities(**_fields(capabilities)), logit_processors=processors, cache=cache)


def decode_link(path: pb.Path) -> Link:
    if not (0 <= path.latency < math.inf and 1 <= path.bandwidth < math.inf):
        raise NodeError("It reported a link with no speed.")
    return Link(path.latency, path.bandwidth)


def _fields(message: Message) -> dict[str, Any]:
    return {field.name: plain(value) if isinstance(value, str) else value for field, value in message.ListFields()}
