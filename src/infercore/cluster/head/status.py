"""The stages and machines of a cluster, as `GET /cluster` shows them."""

from collections.abc import Collection, Iterator
from typing import Any

from infercore.cluster.head.head import Head
from infercore.cluster.head.member import Member
from infercore.cluster.head.remote import Remote
from infercore.cluster.head.route import Route
from infercore.runtime.stage import LOCAL


def describe_stages(route: Route) -> Iterator[dict[str, Any]]:
    """Yield what a cluster knows of each stage, beyond what its scheduler does."""
    for stage, needs, tally in zip(route.layout.stages, route.layout.needs(), route.tallies, strict=True):
        described: dict[str, Any] = {"cached_sequences": tally.sequences, "memory_bytes": sum(needs)}
        if stage.is_group:
            described["group"] = [
                {"node": member.name, "share": share, "memory_bytes": needed}
                for member, share, needed in zip(stage.members, stage.fractions, needs, strict=True)
            ]
        yield described


def describe_nodes(head: Head, active: Collection[Member]) -> list[dict[str, Any]]:
    nodes = [_describe(member, member in active) for member in head.members]
    if head.local is None and head.may_compute:
        nodes.insert(0, {"name": LOCAL, "state": "absent", "reason": str(head.local_fault or "It has no engine.")})
    for peer in head.roster.absent:
        nodes.append({"name": str(peer), "state": peer.state, "address": str(peer.addresses[0]), "reason": peer.reason})
    return nodes


def missing_nodes(head: Head) -> list[str]:
    """Return the labels of the absent machines. A head node that never had an engine is not missed."""
    has_failed = head.local is None and head.local_fault is not None
    absent = {peer.node_id or peer.label: peer.label for peer in head.roster.absent if peer.state == "absent"}
    return [*[LOCAL] * has_failed, *absent.values()]


def _describe(member: Member, is_active: bool) -> dict[str, Any]:
    offer = member.offer
    node: dict[str, Any] = {
        "name": member.name,
        "state": "active" if is_active else "spare",
        "engine": offer.engine,
        "device": offer.costs.device,
        "memory_bytes": offer.memory,
        "read_bytes_per_second": offer.bandwidth,
        "activity": member.activity or None,
    }
    if isinstance(member, Remote):
        link = member.link
        node.update(address=str(member.address), link_seconds=link.latency, link_bytes_per_second=link.bandwidth)
    return node
