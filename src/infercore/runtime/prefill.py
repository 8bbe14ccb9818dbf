"""Chunked prefill: how many prompt tokens a step carries, and whose. It goes by counts, and never by the clock."""

from collections.abc import Sequence

from infercore.runtime.plan import Limits

# While answers are streaming, prompts may add about this many times a decoding step's own time to it.
_SLOWDOWN = 2
_LEAST = 16
_CHUNK_DIVISOR = 4  # for stages that do not say what a position costs


def prompt_budget(limits: Limits, streams: int) -> int:
    """Return the most prompt tokens for a step, while so many answers are streaming.

    A step's fixed cost is worth `1 / prompt_cost` positions, which is few on a CPU that arithmetic bounds.
    """
    if not streams:
        return limits.prefill_chunk
    cost, quarter = limits.prompt_cost, limits.prefill_chunk // _CHUNK_DIVISOR
    beside_one = max(round(_SLOWDOWN / cost), _LEAST) if cost else quarter
    return max(min(beside_one + _SLOWDOWN * (streams // limits.depth - 1), limits.prefill_chunk), 1)


def share(budget: int, needs: Sequence[int], newcomers: int) -> list[int]:
    """Divide `budget` among prompts that are listed oldest first. Each of the last `newcomers` gets at least 1.

    The oldest gets half, so that it always ends. The rest goes to those that need least, so that none waits long.
    """
    grants = [0] * (len(needs) - newcomers) + [1] * newcomers
    budget -= newcomers
    turns = [(0, budget // 2), *((index, budget) for index in sorted(range(len(needs)), key=needs.__getitem__))]
    for index, most in turns if needs else ():
        granted = min(needs[index] - grants[index], most, budget)
        grants[index] += granted
        budget -= granted
    return grants


def pack(budget: int, needs: Sequence[int]) -> list[int]:
    """Do as `share` does for prompts that cannot be cut: the oldest goes whole, and so does each other that fits."""
    grants: list[int] = []
    for need in needs:
        grants.append(need if need <= budget or not grants else 0)
        budget -= grants[-1]
    return grants
