"""The built-in strategies."""

import numpy as np

from infercore.partitioning.fitting import fault_in
from infercore.partitioning.problem import HEAD, Problem, Share, Strategy
from infercore.partitioning.search import cheapest

_ROUNDING = 1 + 1e-6


def latency(problem: Problem) -> list[Share] | None:
    """The least time a token. A machine that would make an answer slower is left out."""
    return cheapest(problem)


def throughput(problem: Problem) -> list[Share] | None:
    """The most steps a second with a full pipeline, and among such plans the least time a token."""
    shares = cheapest(problem, np.maximum)
    return shares and cheapest(problem, ceiling=problem.step_seconds(shares) * _ROUNDING)


def ring(problem: Problem) -> list[Share] | None:
    """Every machine that can hold a layer, with layers in proportion to its memory."""
    memory = [machine.memory for machine in problem.machines]
    able = [index for index in range(len(memory)) if problem.capacity(index, first=index == HEAD, last=False)]
    members = sorted(able, key=lambda index: -memory[index])[: problem.n_layers]
    others = [index for index in members if index != HEAD]
    order = [HEAD] * (HEAD in members) + others[1:] + others[:1]  # the two ends hold more than their layers
    room = {index: problem.capacity(index, first=index == order[0], last=index == order[-1]) for index in order}
    if sum(room.values()) >= problem.n_layers:
        counts = dict.fromkeys(order, 1)
        for _ in range(problem.n_layers - len(order)):
            open_ones = (index for index in order if counts[index] < room[index])
            counts[max(open_ones, key=lambda index: memory[index] / (counts[index] + 0.5))] += 1
        if fault_in(problem, shares := [Share(index, layers) for index, layers in counts.items()]) is None:
            return shares
    return cheapest(problem)  # where this ring is too small or broken, another order may still do


DEFAULT = Strategy("latency", latency, cost=Problem.token_seconds)
BUILT_IN = (DEFAULT, Strategy("throughput", throughput, cost=Problem.step_seconds), Strategy("ring", ring))
