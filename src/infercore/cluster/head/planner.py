"""Turns the members that are present into stages."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from infercore.cluster import tasks
from infercore.cluster.head.links import Links
from infercore.cluster.head.member import Member
from infercore.cluster.head.remote import Remote
from infercore.cluster.head.roster import Peer, Roster
from infercore.contract import Costs, Shard, UnavailableError
from infercore.partitioning import Machine, Problem, Share, Strategy
from infercore.partitioning.fitting import fault_in
from infercore.partitioning.solving import TOLERANCE, Solution, solve, why_unsolved
from infercore.runtime.stage import LOCAL

_MEASURING_ROUNDS = 3
_ROOMY_CONTEXTS = 4


@dataclass(frozen=True, kw_only=True)
class Brief:
    """What is to be planned. Every stage must be able to cache `least_tokens`."""

    model_id: str
    n_layers: int
    activation_bytes: int
    max_context: int
    least_tokens: int
    strategy: Strategy
    split: Sequence[int] | None
    joined_layers: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Layout:
    """`is_split` tells whether it is the one that the user wrote."""

    stages: tuple[tuple[Member, Shard], ...]
    solution: Solution
    is_split: bool

    @property
    def members(self) -> list[Member]:
        return [member for member, _ in self.stages]

    @property
    def token_seconds(self) -> float:
        return self.solution.problem.token_seconds(self.solution.shares)

    def improves_on(self, current: "Layout") -> bool:
        if current.is_split or self.stages == current.stages:
            return False
        new, old = self.solution.cost, current.solution.cost
        if self.is_split or new is None or old is None:
            return True
        is_roomier = self.solution.problem.cache_tokens > current.solution.problem.cache_tokens
        return new < old * TOLERANCE if is_roomier else new * TOLERANCE < old

    def __str__(self) -> str:
        return ", ".join(f"{shard.start_layer} to {shard.end_layer} on {member.name}" for member, shard in self.stages)


class Planner:
    """`local` returns the head node's own member, if it can take a stage."""

    def __init__(self, brief: Brief, roster: Roster, local: Callable[[], Member | None]) -> None:
        self.links = Links()
        self._brief, self._roster, self._local = brief, roster, local

    async def choose(self, *, only_split: bool = False, live_tokens: Sequence[int] = ()) -> Layout:
        """Return a layout whose links have been measured, or raise an UnavailableError that says what is missing.

        It caches the first of `live_tokens` that it can. A split that cannot be had gives way to the strategy.
        """
        self.links.expire()
        rounds = 0
        while True:
            rounds += 1
            nodes = list(self._roster.members.values())
            layout = self._split(nodes, insist=only_split) or await self._solve(nodes, live_tokens)
            pairs = list(pairwise(member for member in layout.members if isinstance(member, Remote)))
            unknown = [pair for pair in pairs if self.links.address(*pair) is None]
            await tasks.all_of(self.links.measure(*pair) for pair in unknown)
            if (not unknown or rounds >= _MEASURING_ROUNDS) and all(self.links.address(*pair) for pair in pairs):
                return layout

    async def contingencies(self, layout: Layout) -> dict[Member, list[Shard]]:
        """Return the shards that each spare would be given if any one node of `layout` were lost."""
        shards: dict[Member, list[Shard]] = defaultdict(list)
        for lost in (member for member in layout.members if isinstance(member, Remote)):
            try:
                left = await self._solve([node for node in self._roster.members.values() if node is not lost], ())
            except UnavailableError:
                continue
            for member, shard in left.stages:
                if member not in layout.members and shard not in shards[member]:
                    shards[member].append(shard)
        return shards

    def _split(self, nodes: list[Remote], *, insist: bool) -> Layout | None:
        if (split := self._brief.split) is None:
            return None
        members = [self._local(), *nodes]
        problem = self._problem(nodes, self._brief.least_tokens, members[0])
        named = [members[0], *self._roster.in_order()]
        wanted = [(each, layers) for each, layers in zip(named, split, strict=False) if layers]
        if absent := [each for each, _ in wanted if isinstance(each, Peer)]:
            fault: str | None = waiting_for(absent)
        elif more := any(split[len(named) :]) and len(split) - len(named):
            fault = f"Waiting to discover {more} more node{'s' * (more > 1)} for the split."
        elif len({each for each, _ in wanted}) < len(wanted):
            fault = "Two of the split's peers are the same node. Give each node once."
        elif split[0] and members[0] is None:
            fault = "The split gives layers to this machine, which cannot run them."
        else:
            shares = tuple(Share(members.index(each), layers) for each, layers in wanted if not isinstance(each, Peer))
            if (fault := fault_in(problem, shares)) is None:
                return self._layout(members, Solution(problem, shares), is_split=True)
        if insist:
            raise UnavailableError(fault)
        return None

    async def _solve(self, nodes: list[Remote], live_tokens: Sequence[int]) -> Layout:
        brief, members = self._brief, [self._local(), *nodes]
        if not any(members):
            raise UnavailableError(waiting_for(self._roster.absent) or "Waiting for a node.")
        for tokens in (*(tokens for tokens in live_tokens if tokens > brief.least_tokens), brief.least_tokens):
            problem = self._problem(nodes, tokens, members[0])
            roomier = _ROOMY_CONTEXTS * brief.max_context, brief.max_context
            if solution := await asyncio.to_thread(solve, problem, brief.strategy, roomier):
                return self._layout(members, solution, is_split=False)
        reason = await asyncio.to_thread(why_unsolved, problem)
        raise UnavailableError(f"{reason} {waiting_for(self._roster.absent)}".strip())

    def _problem(self, nodes: list[Remote], tokens: int, local: Member | None) -> Problem:
        nothing = Machine(name=LOCAL, memory=0, bandwidth=1, costs=Costs(layer_bytes=1))
        return Problem(
            n_layers=self._brief.n_layers,
            machines=[nothing if local is None else _machine(local), *map(_machine, nodes)],
            links=self.links.table(nodes),
            cache_tokens=tokens,
            activation_bytes=self._brief.activation_bytes,
            joined_layers=self._brief.joined_layers,
        )

    def _layout(self, members: Sequence[Member | None], solution: Solution, *, is_split: bool) -> Layout:
        stages, start = [], 0
        for share in solution.shares:
            member = members[share.machine]
            assert member is not None  # a head node that cannot take a stage lends no memory
            stages.append((member, Shard(self._brief.model_id, start, start + share.layers - 1, self._brief.n_layers)))
            start += share.layers
        return Layout(tuple(stages), solution, is_split)


def waiting_for(peers: Sequence[Peer]) -> str:
    return " ".join(f"Waiting for {peer}. {peer.fault or ''}".strip() for peer in peers)


def _machine(member: Member) -> Machine:
    offer = member.offer
    return Machine(name=member.name, memory=offer.memory, bandwidth=offer.bandwidth, costs=offer.costs)
