"""What the head does while all is well: it readies the spares, and looks for a better layout."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError
from infercore.cluster.head import links
from infercore.cluster.head.head import Head
from infercore.cluster.head.member import Local, Member
from infercore.cluster.head.planner import Layout
from infercore.contract import Shard, UnavailableError

_IDLE_CHECK_S = 0.2


async def await_better(head: Head, current: Layout, is_idle: Callable[[], bool]) -> Layout:
    """Return a better layout once its weights are in place and no answer is live. That may be never."""

    async def changed() -> None:
        await head.roster.changed.wait()

    while True:
        head.roster.changed.clear()
        with suppress(NodeError):  # a spare has ended, which changes the roster
            if better := await tasks.first_of(changed(), _review(head, current, is_idle)):
                return better


async def _review(head: Head, current: Layout, is_idle: Callable[[], bool]) -> Layout | None:
    with suppress(UnavailableError):
        if not current.is_split and (candidate := await head.planner.choose()).improves_on(current):
            await tasks.all_of(_ready(member, [shard], current) for member, shard in candidate.stages)
            while not is_idle():  # noqa: ASYNC110
                await asyncio.sleep(_IDLE_CHECK_S)
            return candidate
    if spares := [member for member in head.members if member not in current.members]:
        shards = await head.planner.contingencies(current)
        await tasks.all_of(_ready(spare, shards.get(spare, []), current) for spare in spares)
    await (asyncio.sleep(links.RETRY_S) if head.planner.links.any_failed else asyncio.Future())
    return None


async def _ready(member: Member, shards: list[Shard], current: Layout) -> None:
    """A spare node loads each shard once, since converting weights can take longer than fetching them."""
    is_active = member in current.members
    for shard in shards:
        if shard not in member.warmed:
            await (member.fetch(shard) if is_active or isinstance(member, Local) else member.load(shard))
    if not is_active and member.loaded not in shards:
        await member.unload()
