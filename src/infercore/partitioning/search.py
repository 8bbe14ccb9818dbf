"""Finds the cheapest stages. For one order of the machines that is exact, by dynamic programming over the layers."""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from infercore.contract import Array
from infercore.partitioning.fitting import EXACT_UP_TO, fitting_order
from infercore.partitioning.problem import HEAD, Problem, Share

_TRIED_AS_LAST = 4
_PREFER_EVEN = 1e-9  # decides between splits that would otherwise tie


def cheapest(problem: Problem, combine: np.ufunc = np.add, ceiling: float = math.inf) -> list[Share] | None:
    """Minimise the times of stages and hops, joined by `combine`, where none may exceed `ceiling`."""
    count = len(problem.machines)
    evenness = 1 + _PREFER_EVEN * _spans(np.ones(problem.n_layers)) / problem.n_layers
    stages = [_stage_table(problem, index, evenness) for index in range(count)]
    hops = np.array([[problem.hop_seconds(sender, receiver) for receiver in range(count)] for sender in range(count)])
    entries = np.array([problem.hop_seconds(HEAD, index, activations=False) for index in range(count)])
    exits = np.array([problem.hop_seconds(index, HEAD, activations=False) for index in range(count)])
    orders = list(_orders(problem, hops))  # the same under any ceiling, so a plan that meets one is found again
    for table in (*stages, hops, entries, exits):
        table[table > ceiling] = math.inf
    least, best = math.inf, None
    for order in orders:
        indexes = [HEAD, *order]
        tables = [stages[index] for index in indexes], hops[np.ix_(indexes, indexes)], entries[indexes], exits[indexes]
        cost, stops = _along(*tables, combine)
        if cost < least:
            least, best = cost, [Share(indexes[place], layers) for place, layers in stops]
    return best


def _stage_table(problem: Problem, index: int, evenness: Array) -> Array:
    """`[start, end]` is the time for the layers from `start` up to `end`, or infinity if they do not fit."""
    machine, total = problem.machines[index], problem.n_layers
    seconds = _spans(machine.layer_seconds(total))
    seconds *= evenness
    seconds[:, total] += machine.seconds(0, last=True)
    seconds[~problem.fits(index)] = math.inf
    return seconds


def _spans(values: Array) -> Array:
    """`[start, end]` is the sum of the values from `start` up to `end`."""
    totals = np.concatenate([[0], values.cumsum()])
    sums: Array = totals - totals[:, None]
    return sums


def _along(
    stages: Sequence[Array], hops: Array, entries: Array, exits: Array, combine: np.ufunc
) -> tuple[float, list[tuple[int, int]]]:
    """Return the least cost, with the place and the layers of each stage. Any machine may be left out."""
    # The least cost at which each machine can begin at, or end before, each layer.
    arriving = np.full((len(stages), len(stages[0])), math.inf)
    leaving = arriving.copy()
    for place, table in enumerate(stages):
        arriving[place] = combine(leaving, hops[:, place, None]).min(0)
        arriving[place, 0] = entries[place]
        leaving[place] = combine(arriving[place, :, None], table).min(0)
    totals = combine(leaving[:, -1], exits)
    place, end = int(totals.argmin()), leaving.shape[1] - 1
    if (cost := float(totals[place])) == math.inf:
        return cost, []
    stops: list[tuple[int, int]] = []
    while True:
        start = int(combine(arriving[place], stages[place][:, end]).argmin())
        stops.insert(0, (place, end - start))
        if start == 0:
            return cost, stops
        place, end = int(combine(leaving[:place, start], hops[:place, place]).argmin()), start


def _orders(problem: Problem, hops: Array) -> Iterator[Sequence[int]]:
    others = range(1, len(problem.machines))
    if len(others) <= EXACT_UP_TO:
        yield from permutations(others)
        return
    by_speed = sorted(others, key=lambda index: problem.machines[index].seconds(1, last=False))
    yield by_speed
    yield by_speed[::-1]
    for last in by_speed[:_TRIED_AS_LAST]:  # the last stage also runs the LM head
        yield [*(index for index in by_speed if index != last), last]
    chain, left = [HEAD], set(others)
    while left:  # each the nearest to the one before, which keeps machines on one switch together
        chain.append(min(left, key=lambda index: (hops[chain[-1], index], index)))
        left.remove(chain[-1])
    yield chain[1:]
    if fitting := fitting_order(problem):  # so that a model which is said to fit always does
        yield [index for index in fitting if index != HEAD]
