"""What a cluster would do, for `infercore plan`."""

from contextlib import AsyncExitStack

from infercore.cluster.errors import NodeError
from infercore.cluster.head.head import Setup, open_heads
from infercore.cluster.head.layout import Layout, PlannedStage
from infercore.cluster.head.links import GroupLinks
from infercore.cluster.head.member import Member
from infercore.cluster.head.remote import Remote
from infercore.contract import ConfigError, UnavailableError
from infercore.engine.sizes import format_size

_STEP_S = 0.001  # for scheduling, sampling and waking the engine's thread, which no layout changes


async def preview(setup: Setup) -> str:
    """Ask the nodes for their offers and measure the links. Nothing is loaded, and no weights are fetched."""
    async with AsyncExitStack() as resources:
        (head,) = await open_heads(setup, resources, looks_only=True)
        await head.roster.settle(patience=0)
        try:
            layout = await head.planner.choose(insist=True, is_idle=True)
        except (UnavailableError, NodeError) as error:
            raise ConfigError(
                str(error).replace("Waiting for", "Missing:").replace("Waiting to", "Failed to")
            ) from None
        problem, shares = layout.solution.problem, layout.solution.shares
        how = "as --split says" if layout.is_split else f"by the strategy {setup.strategy.name}"
        lines = [
            f"{head.title}, {how}",
            "",
            *_table(layout, head.members),
            "",
            *(_described(stage, head.planner.group_links) for stage in layout.stages if stage.is_group),
            f"The memory includes a cache of {problem.cache_tokens} tokens.",
            f"Predicted: {1 / (layout.token_seconds + _STEP_S):.1f} tokens/s for one answer, "
            f"and {1 / problem.step_seconds(shares):.1f} steps/s with every stage busy.",
        ]
        return "\n".join(lines)


def _described(group: PlannedStage, links: GroupLinks) -> str:
    slowest = links.worst_of(group.members)
    return (
        f"{group.name} share each of their layers, by tensor parallelism. "
        f"Their links take {1000 * slowest.latency:.2f} ms, and carry {8 * slowest.bandwidth / 1e9:.2f} Gbit/s."
    )


def _table(layout: Layout, members: list[Member]) -> list[str]:
    problem, shares = layout.solution.problem, layout.solution.shares
    parts = {}
    for stage, needs, time in zip(layout.stages, layout.needs(), problem.stage_seconds(shares), strict=True):
        for member, share, memory in zip(stage.members, stage.fractions, needs, strict=True):
            part = f" ({share:.0%})" * stage.is_group
            span = f"{stage.shard.start_layer}-{stage.shard.end_layer}{part}"
            parts[member] = span, format_size(memory), f"{1000 * time:.2f} ms"
    parts |= {member: ("spare", "-", "-") for member in members if member not in parts}
    rows = [("NODE", "ENGINE", "DEVICE", "LAYERS", "NEEDS", "LENDS", "READS", "A TOKEN", "LINK")]
    for member, (layers, needed, seconds) in parts.items():
        offer = member.offer
        link = f"{1000 * member.link.latency:.2f} ms" if isinstance(member, Remote) else "-"
        own = format_size(offer.memory), f"{offer.bandwidth / 1e9:.1f} GB/s"
        rows.append((member.name, offer.engine, offer.costs.device, layers, needed, *own, seconds, link))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
