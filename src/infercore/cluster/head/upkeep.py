"""What the head node does while all is well: it readies the spares, and looks for a better layout."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from infercore.cluster import tasks
from infercore.cluster.errors import NodeError
from infercore.cluster.head import links
from infercore.cluster.head.head import Head
from infercore.cluster.head.layout import Layout
from infercore.cluster.head.local import Local
from infercore.cluster.head.member import Member
from infercore.contract import Shard, UnavailableError

logger = logging.getLogger(__name__)

_RETRY_AFTER_REFUSAL_S = 60


async def await_better(head: Head, current: Layout, idle: Callable[[], Awaitable[None]]) -> Layout:
    """Return a better layout once its weights are in place and no answer is live. That may be never."""

    async def changed() -> None:
        await head.roster.changed.wait()

    while True:
        head.roster.changed.clear()
        if better := await tasks.first_of(changed(), _review(head, current, idle)):
            return better


async def _review(head: Head, current: Layout, idle: Callable[[], Awaitable[None]]) -> Layout | None:
    """A member that ends changes the roster, which stops this. Any other error is a refusal to fetch."""
    retry_after = None
    try:
        if not current.is_split and (candidate := await head.planner.choose()).improves_on(current):
            await tasks.all_of(
                _ready(member, {stage.shard: not stage.is_group}, current)
                for stage in candidate.stages
                for member in stage.members
            )
            await idle()
            if not candidate.group_links or (candidate := await head.planner.choose(is_idle=True)).improves_on(current):
                return candidate
    except UnavailableError:
        pass
    except NodeError as error:
        logger.warning("A better plan cannot be used yet. %s", error)
        retry_after = _RETRY_AFTER_REFUSAL_S
    if spares := [member for member in head.members if member not in current.members]:
        shards = await head.planner.contingencies(current)
        with suppress(NodeError):
            await tasks.all_of(_ready(spare, shards.get(spare, {}), current) for spare in spares)
    retry_after = retry_after or (links.RETRY_S if head.planner.lacks_links else None)
    await (asyncio.sleep(retry_after) if retry_after else asyncio.Future())
    return None


async def _ready(member: Member, shards: Mapping[Shard, bool], current: Layout) -> None:
    """A spare node loads each shard once, since converting weights can take longer than fetching them.

    It can load a slice only with its group, so it just fetches a shard that `shards` does not say is whole.
    """
    is_active = member in current.members
    for shard, is_whole in shards.items():
        if shard not in member.warmed:
            can_load = is_whole and not is_active and not isinstance(member, Local)
            await (member.load(shard) if can_load else member.fetch(shard))
    if not is_active and member.loaded not in shards:
        await member.unload()
