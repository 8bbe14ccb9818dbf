"""What a cluster would do, for `infercore plan`."""

from contextlib import AsyncExitStack

from infercore.cluster.errors import NodeError
from infercore.cluster.head.head import Setup, open_heads
from infercore.cluster.head.member import Member
from infercore.cluster.head.planner import Layout
from infercore.cluster.head.remote import Remote
from infercore.contract import ConfigError, UnavailableError
from infercore.engine.sizes import format_size


async def preview(setup: Setup) -> str:
    """Ask the nodes for their offers and measure the links. Nothing is loaded, and no weights are fetched."""
    async with AsyncExitStack() as resources:
        (head,) = await open_heads(setup, resources, looks_only=True)
        await head.roster.settle(patience=0)
        try:
            layout = await head.planner.choose(only_split=True)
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
            f"The memory includes a cache of {problem.cache_tokens} tokens.",
            f"Predicted: {1 / layout.token_seconds:.1f} tokens/s for one answer, "
            f"and {1 / problem.step_seconds(shares):.1f} steps/s with every stage busy.",
        ]
        return "\n".join(lines)


def _table(layout: Layout, members: list[Member]) -> list[str]:
    problem, shares = layout.solution.problem, layout.solution.shares
    figures = zip(layout.stages, problem.memory(shares), problem.stage_seconds(shares), strict=True)
    parts = {
        member: (f"{shard.start_layer}-{shard.end_layer}", format_size(memory), f"{1000 * seconds:.2f} ms")
        for (member, shard), memory, seconds in figures
    }
    parts |= {member: ("spare", "-", "-") for member in members if member not in parts}
    rows = [("NODE", "ENGINE", "DEVICE", "LAYERS", "NEEDS", "LENDS", "READS", "A TOKEN", "LINK")]
    for member, (layers, needed, seconds) in parts.items():
        offer = member.offer
        link = f"{1000 * member.link.latency:.2f} ms" if isinstance(member, Remote) else "-"
        own = format_size(offer.memory), f"{offer.bandwidth / 1e9:.1f} GB/s"
        rows.append((member.name, offer.engine, offer.costs.device, layers, needed, *own, seconds, link))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
