"""Brings up one stage of a route: links its members if it is a group, and loads them."""

import secrets

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError
from infercore.cluster.head.layout import PlannedStage
from infercore.cluster.head.links import GroupLinks
from infercore.cluster.head.member import Listener
from infercore.cluster.head.remote import Remote
from infercore.cluster.wire import node_pb2 as pb
from infercore.runtime.pipeline import common_capabilities
from infercore.runtime.stage import StageInfo


async def open_planned(stage: PlannedStage, epoch: int, links: GroupLinks, listener: Listener) -> StageInfo:
    """Return it as the scheduler sees it, which is as one engine."""
    if stage.is_group:
        key = secrets.token_bytes()
        wirings = (_wiring(stage, rank, epoch, key, links) for rank in range(len(stage.members)))
        try:
            await tasks.all_of(each.join(own, listener) for each, own in zip(stage.members, wirings, strict=True))
        except NodeError:
            links.forget(*stage.members)
            raise
    loaded = await tasks.all_of(member.load(stage.shard, in_group=stage.is_group) for member in stage.members)
    leader = stage.members[0]
    return StageInfo(
        engine_name=leader.offer.engine, shard=stage.shard, capabilities=common_capabilities(loaded), node=leader.name
    )


def _wiring(stage: PlannedStage, rank: int, epoch: int, key: bytes, links: GroupLinks) -> pb.GroupWiring:
    wiring = pb.GroupWiring(epoch=epoch, key=key, rank=rank)
    for other, (member, share) in enumerate(zip(stage.members, stage.shares, strict=True)):
        described = wiring.members.add(name=member.name, share=share)
        if other > rank and isinstance(member, Remote):
            address = links.address(stage.members[rank], member) or str(member.address)
            described.link.CopyFrom(member.wiring(epoch, address))
            described.group_port = member.group_address.port
    return wiring
