"""Applies a strategy: checks what it returns, and leaves as much room for the cache as costs no speed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from infercore.engine.sizes import format_size
from infercore.partitioning import strategies
from infercore.partitioning.fitting import fault_in, shortfall
from infercore.partitioning.problem import Problem, Share, Strategy

logger = logging.getLogger(__name__)

TOLERANCE = 1.05
"""Plans whose costs are within this of each other count as equally good."""


@dataclass(frozen=True)
class Solution:
    """Stages that work. `cost` is by the strategy's own measure, if it has one.

    If some of the problem's machines are groups, `teams` has the indexes of the real ones that each stands for.
    """

    problem: Problem
    shares: tuple[Share, ...]
    cost: float | None = None
    teams: tuple[tuple[int, ...], ...] = ()


def solve(problem: Problem, strategy: Strategy, more_tokens: Sequence[int] = ()) -> Solution | None:
    """Plan for the first of `more_tokens` that as few machines can cache at the same speed, or else as asked.

    A strategy alone would fill the fastest machine with layers, and leave it room for one short answer.
    """
    if (least := _apply(problem, strategy)) is None:
        return None
    for tokens in more_tokens:
        roomier = _apply(replace(problem, cache_tokens=tokens), strategy) if tokens > problem.cache_tokens else None
        if roomier and _is_as_good(roomier, least):
            return roomier
    return least


def why_unsolved(problem: Problem) -> str:
    if not (missing := shortfall(problem)):
        return "The machines have the memory for the model, but cannot reach each other."
    lent = format_size(sum(machine.memory for machine in problem.machines))
    return (
        f"The model does not fit, by {format_size(missing)}. The machines lend {lent}, and it needs a cache of "
        f"{problem.cache_tokens} tokens beside its weights. Add a node, raise --memory, or lower --quantize or "
        "--max-context."
    )


def _apply(problem: Problem, strategy: Strategy) -> Solution | None:
    try:
        if (planned := strategy.plan(problem)) is None:
            return None
        if (fault := fault_in(problem, shares := tuple(planned))) is None:
            return Solution(problem, shares, None if strategy.cost is None else strategy.cost(problem, shares))
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    if strategy is strategies.DEFAULT:
        raise AssertionError(fault)
    logger.warning("The strategy %s failed, so %s stands in. %s", strategy.name, strategies.DEFAULT.name, fault)
    return _apply(problem, strategies.DEFAULT)


def _is_as_good(one: Solution, other: Solution) -> bool:
    if one.cost is None or other.cost is None:
        return {share.machine for share in one.shares} == {share.machine for share in other.shares}
    return len(one.shares) <= len(other.shares) and one.cost < other.cost * TOLERANCE
