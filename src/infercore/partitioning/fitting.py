"""Whether a model fits, and if not, by how much."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np

from infercore.engine.sizes import format_size
from infercore.models.spec import fault_in_cuts
from infercore.partitioning.problem import HEAD, Problem, Share, layers_of

EXACT_UP_TO = 5
"""With no more machines than this beside the head node, every order is tried."""


def fitting_order(problem: Problem) -> list[int] | None:
    """Return machines in an order in which they can hold every layer, if one is found. Links are not counted.

    It misses none where the layers are alike, or the machines few. Otherwise that would be bin packing.
    """
    counted = _order_by_capacity(problem)
    if not problem.joined_layers and (counted or all(len(set(each.costs.layers)) < 2 for each in problem.machines)):
        return counted
    others = sorted(range(1, len(problem.machines)), key=lambda index: -problem.machines[index].memory)
    likely = [[index for index in counted or () if index != HEAD], others, others[::-1], others[1:] + others[:1]]
    fits = [problem.fits(index) for index in range(len(problem.machines))]
    for order in permutations(others) if len(others) <= EXACT_UP_TO else likely:
        reached = np.arange(problem.n_layers + 1) == 0
        for index in (HEAD, *order):
            reached |= fits[index][reached].any(0)
        if reached[-1]:
            return [HEAD, *order]
    return None


def _order_by_capacity(problem: Problem) -> list[int] | None:
    indexes = range(len(problem.machines))
    for index in indexes:
        if problem.capacity(index, first=True, last=True) == problem.n_layers:
            return [index]
    first, middle, last = (
        [problem.capacity(index, first=is_first, last=is_last) for index in indexes]
        for is_first, is_last in ((True, False), (False, False), (False, True))
    )
    middle[HEAD] = last[HEAD] = 0
    gains = {
        (start, end): first[start] - middle[start] + last[end] - middle[end]
        for start, end in permutations(indexes, 2)
        if first[start] and last[end]
    }
    if problem.n_layers < 2 or not gains or sum(middle) + max(gains.values()) < problem.n_layers:
        return None
    start, end = max(gains, key=gains.__getitem__)
    return [start, *(index for index in indexes if middle[index] and index not in (start, end)), end]


def shortfall(problem: Problem) -> int:
    """Return the fewest bytes that, given to the machine that has the most, would make the model fit."""
    machines = list(problem.machines)
    index = max(range(len(machines)), key=lambda index: machines[index].memory)
    roomiest = machines[index]
    low, high = 0, roomiest.costs.stage_memory(range(problem.n_layers), problem.n_layers, problem.cache_tokens)
    while low < high:
        extra = (low + high) // 2
        machines[index] = replace(roomiest, memory=roomiest.memory + extra)
        low, high = (low, extra) if fitting_order(replace(problem, machines=machines)) else (extra + 1, high)
    return low


def fault_in(problem: Problem, shares: Sequence[Share]) -> str | None:
    """Say why these stages cannot run the model, if they cannot."""
    indexes, counts = [share.machine for share in shares], [share.layers for share in shares]
    if sum(counts) != problem.n_layers or any(type(each) is not int or each < 1 for each in counts):
        return f"The stages have {counts} layers. Each needs at least one, and the model has {problem.n_layers}."
    if len(set(indexes) & set(range(len(problem.machines)))) != len(indexes) or HEAD in indexes[1:]:
        return f"The stages are on the machines {indexes}. Each may have one, and the head node only the first."
    if fault := fault_in_cuts([layers.start for layers in layers_of(shares)], problem.joined_layers):
        return fault
    for share, needed in zip(shares, problem.memory(shares), strict=True):
        if needed > (machine := problem.machines[share.machine]).memory:
            return (
                f"{share.layers} layers need {format_size(needed)} on {machine.name}, which lends "
                f"{format_size(machine.memory)}. That is {format_size(needed - machine.memory)} too little."
            )
    for sender, receiver in zip([HEAD, *indexes], [*indexes, HEAD], strict=True):
        if problem.hop_seconds(sender, receiver) == math.inf:
            return f"{problem.machines[sender].name} cannot reach {problem.machines[receiver].name}."
    return None
