"""A group as one machine, so that any strategy can give it a stage."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from infercore.contract import Array, Costs, LayerCosts
from infercore.partitioning.portions import Portions
from infercore.partitioning.problem import HEAD, Link, Machine, Problem

_Costs = TypeVar("_Costs", Costs, LayerCosts)

_STEPS = 16  # of the largest share. Coarse shares stay the same from start to start, and so do the converted weights.
_ALIKE = 0.75  # speeds within this of each other count as equal, since they are measured no better
_EXCHANGE_S = 20e-6  # beyond the link's own time, for cold caches and for waiting on the slowest member
_MESSAGE_S = 15e-6  # for each further member
_STEP_S = 300e-6  # for passing a step to the followers

NOBODY = Machine(name="", memory=0, bandwidth=1, costs=Costs(layer_bytes=1))
"""Stands for a head node that takes no stage of its own."""


@dataclass(frozen=True, kw_only=True)
class Grouping:
    """Which of a problem's machines may share layers.

    Attributes:
        kinds: Only machines of one kind can be in a group. None is for one that cannot be in any.
        links: Between members, by their indexes in ascending order. A pair that is missing cannot be in a group.
        speeds: The `bandwidth` of a team's members while all of them work, where that has been measured.
        size: What the user asked for. None leaves it to the planner.
        shares: The user's, for a group of that size.
    """

    portions: Portions
    vocab_size: int
    max_size: int
    size: int | None = None
    shares: tuple[int, ...] = ()
    kinds: Sequence[str | None] = ()
    links: Mapping[tuple[int, int], Link] = field(default_factory=dict)
    speeds: Mapping[tuple[int, ...], Sequence[float]] = field(default_factory=dict)

    def link_of(self, team: Sequence[int]) -> Link | None:
        """Return the worst latency and bandwidth among these machines, if they are all linked."""
        pairs = list(combinations(team, 2))
        return Link.worst([self.links[pair] for pair in pairs]) if pairs and self.links.keys() >= {*pairs} else None


@dataclass(frozen=True, kw_only=True)
class Group(Machine):
    """Its `costs` are its fullest member's, scaled to the memory of all. Each of `members` has its own slice's."""

    members: tuple[Machine, ...]
    shares: tuple[int, ...]
    times: tuple[float, ...]
    head_seconds: float

    def seconds(self, layers: int | range, *, last: bool) -> float:
        own = sum(self.times[layers.start : layers.stop]) if isinstance(layers, range) else layers * max(self.times)
        return own + last * self.head_seconds

    def layer_seconds(self, n_layers: int) -> Array:
        return np.array(self.times)


def grouped(problem: Problem, grouping: Grouping, teams: Sequence[Sequence[int]]) -> Problem:
    """Return the problem with a machine for each team, whose members must be linked. The first is the head node's."""
    lent = sum(problem.machines[index].memory for team in teams for index in team)
    machines = [
        _group(problem, grouping, team, lent) if team[1:] else problem.machines[team[0]] if team else NOBODY
        for team in teams
    ]
    places = {team[0] if team else HEAD: place for place, team in enumerate(teams)}
    links = {
        (places[one], places[other]): link
        for (one, other), link in problem.links.items()
        if one in places and other in places
    }
    return replace(problem, machines=machines, links=links)


def exchange_seconds(problem: Problem, team: Sequence[int], link: Link) -> float:
    """How long it takes each member to send every other its part of one token's sum."""
    size, others = problem.machines[team[0]].costs.exchange_bytes or problem.activation_bytes, len(team) - 1
    return _EXCHANGE_S + link.latency + (others - 1) * _MESSAGE_S + others * size / link.bandwidth


def _group(problem: Problem, grouping: Grouping, team: Sequence[int], lent: int) -> Group:
    machines, link = [problem.machines[index] for index in team], grouping.link_of(team)
    assert link is not None
    if speeds := grouping.speeds.get(tuple(team)):
        machines = [replace(machine, bandwidth=speed) for machine, speed in zip(machines, speeds, strict=True)]
    memory = sum(machine.memory for machine in machines)
    is_given = len(grouping.shares) == len(team)
    shares = grouping.shares if is_given else _shares(problem, grouping.portions, machines, memory / lent)
    slices = grouping.portions.slices(shares)
    members = tuple(replace(each, costs=own.of(each.costs)) for each, own in zip(machines, slices, strict=True))
    whole = np.array([machine.layer_seconds(problem.n_layers) for machine in machines])
    parts = np.array([[(layer.mixer, layer.ffn) for layer in own.layers] for own in slices])
    times = (whole[..., None] * parts).max(0).sum(1)  # each exchange waits for the slowest
    times += exchange_seconds(problem, team, link) * np.array([layer.exchanges for layer in slices[0].layers])
    times += _STEP_S / problem.n_layers
    is_rounded = 0 < machines[0].costs.exchange_bytes < problem.activation_bytes
    logits = grouping.vocab_size * (1 - slices[0].head) * (2 if is_rounded else 4)
    scales = [memory / member.memory for member in members]
    layers = zip(*(member.costs.layers for member in members), strict=True)
    return Group(
        name=" + ".join(machine.name for machine in machines),
        memory=memory,
        bandwidth=sum(machine.bandwidth for machine in machines),
        costs=_fullest([member.costs for member in members], scales).with_layers(
            _fullest(each, scales) for each in layers
        ),
        members=members,
        shares=shares,
        times=tuple(times.tolist()),
        head_seconds=max(each.seconds(0, last=True) for each in members) + 2 * link.latency + logits / link.bandwidth,
    )


def _shares(problem: Problem, portions: Portions, machines: Sequence[Machine], part: float) -> tuple[int, ...]:
    """They follow speed, and lean towards memory as far as it takes for the group to hold its `part` of the model."""
    speeds = np.array([1 / machine.seconds(range(problem.n_layers), last=True) for machine in machines])
    speeds[speeds >= _ALIKE * speeds.max()] = speeds.max()
    room = np.array([float(machine.memory) for machine in machines])

    def fullness(shares: tuple[int, ...]) -> float:
        layers, slices = range(problem.n_layers), portions.slices(shares)
        needs = (
            own.of(machine.costs).stage_memory(layers, problem.n_layers, problem.cache_tokens) / machine.memory
            for machine, own in zip(machines, slices, strict=True)
        )
        return part * max(needs)

    tried: dict[tuple[int, ...], float] = {}
    for leaning in np.linspace(0, 1, 9):
        mixed = (1 - leaning) * speeds / speeds.sum() + leaning * room / room.sum()
        steps = np.maximum(np.rint(_STEPS * mixed / mixed.max()), 1).astype(int)
        shares = tuple((steps // np.gcd.reduce(steps)).tolist())
        if shares not in tried:
            tried[shares] = fullness(shares)
        if tried[shares] <= 1:
            break
    return min(tried, key=tried.__getitem__)


def _fullest(costs: Sequence[_Costs], scales: Sequence[float]) -> _Costs:
    sizes: dict[str, Any] = {
        name: max(math.ceil(getattr(each, name) * scale) for each, scale in zip(costs, scales, strict=True))
        for name in vars(costs[0])
        if name.endswith("_bytes")
    }
    return replace(costs[0], **sizes)
