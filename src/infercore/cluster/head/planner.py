"""Turns the members that are present into stages."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from infercore.cluster import tasks
from infercore.cluster.head.layout import Layout
from infercore.cluster.head.links import RETRY_S, GroupLinks, Links
from infercore.cluster.head.member import Member
from infercore.cluster.head.remote import Remote
from infercore.cluster.head.roster import Peer, Roster, waiting_for
from infercore.cluster.net.trust import Trust
from infercore.contract import Shard, UnavailableError
from infercore.partitioning import Machine, Problem, Share, Strategy
from infercore.partitioning.fitting import fault_in
from infercore.partitioning.groups import NOBODY, Grouping, grouped
from infercore.partitioning.solving import Solution, why_unsolved
from infercore.partitioning.teams import Team, chunks, solve_with_groups, with_head_first
from infercore.runtime.stage import LOCAL

_MEASURING_ROUNDS = 3
_ROOMY_CONTEXTS = 4
_UNASKED_RETRY_S = 600  # a firewall may keep a port shut for good, and each try could delay a recovery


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
    grouping: Grouping
    joined_layers: frozenset[int] = frozenset()


class Planner:
    """`local` returns the head node's own member, if it can take a stage."""

    def __init__(self, brief: Brief, roster: Roster, local: Callable[[], Member | None], trust: Trust | None) -> None:
        self._brief, self._roster, self._local = brief, roster, local
        self._size = brief.grouping.size or 1
        self._speeds: dict[tuple[Member, ...], list[float]] = {}
        self.links, self.group_links = Links(), GroupLinks(trust, RETRY_S if self._size > 1 else _UNASKED_RETRY_S)

    @property
    def lacks_links(self) -> bool:
        """Whether a link that has failed is worth trying again soon."""
        return bool(self.links.faults or (self._size > 1 and self.group_links.faults))

    async def choose(self, *, insist: bool = False, is_idle: bool = False, live_tokens: Sequence[int] = ()) -> Layout:
        """Return a layout whose links have been measured, or raise an UnavailableError that says what is missing.

        It caches the first of `live_tokens` that it can. Unless it is to `insist`, a split that cannot be had gives way
        to the strategy, and a group to a smaller one. If the cluster `is_idle`, a group's members are also timed at
        once, since they may share a host's cores or its memory bus.
        """
        self.links.expire()
        self.group_links.expire()
        self._speeds = {team: each for team, each in self._speeds.items() if not any(one.fault for one in team)}
        rounds = 0
        while True:
            rounds += 1
            members = self._members()
            grouping = self._grouping(members, guesses=self._size > 1 or rounds <= _MEASURING_ROUNDS)
            layout = self._split(members, grouping, insist=insist) or await self._solve(
                members, grouping, live_tokens, insist=insist
            )
            used = [(self.links, pair) for pair in layout.hops] + [
                (self.group_links, pair) for pair in layout.group_links
            ]
            unknown = [(links, pair) for links, pair in used if links.address(*pair) is None]
            await tasks.all_of(links.measure(*pair) for links, pair in unknown)
            is_settled = not unknown or (rounds >= _MEASURING_ROUNDS and not layout.group_links)
            if is_settled and all(links.address(*pair) for links, pair in used):
                untimed = [each.members for each in layout.stages if each.is_group and each.members not in self._speeds]
                if not (is_idle and untimed):
                    return layout
                for team in untimed:
                    self._speeds[team] = await tasks.all_of(member.speed() for member in team)

    async def contingencies(self, layout: Layout) -> dict[Member, dict[Shard, bool]]:
        """Return the shards that each spare would get if any one node of `layout` were lost, and whether whole."""
        shards: dict[Member, dict[Shard, bool]] = defaultdict(dict)
        for lost in (member for member in layout.members if isinstance(member, Remote)):
            members = [member for member in self._members() if member is not lost]
            try:
                left = await self._solve(members, self._grouping(members, guesses=self._size > 1), ())
            except UnavailableError:
                continue
            for stage in left.stages:
                for member in set(stage.members) - set(layout.members):
                    shards[member][stage.shard] = shards[member].get(stage.shard) or not stage.is_group
        return shards

    def _members(self) -> list[Member | None]:
        return [self._local(), *dict.fromkeys(each for each in self._roster.in_order() if isinstance(each, Remote))]

    def _split(self, members: list[Member | None], grouping: Grouping, *, insist: bool) -> Layout | None:
        if (split := self._brief.split) is None:
            return None
        local, peers = members[0], self._roster.in_order()
        named: list[tuple[Member | Peer | None, ...]] = (
            chunks([local, *peers], self._size) if split[0] else [(), *chunks(peers, self._size)]
        )
        wanted = [(team, layers) for team, layers in zip(named, split, strict=False) if layers]
        chosen = [each for team, _ in wanted for each in team]
        more = (len(split) - (not split[0])) * self._size - len(peers) - bool(split[0])
        if absent := [each for each in chosen if isinstance(each, Peer)]:
            fault: str | None = waiting_for(absent)
        elif more > 0 and self._roster.discovers and any(split[len(split) + -more // self._size :]):
            fault = f"Waiting to discover {more} more node{'s' * (more > 1)} for the split."
        elif len(set(chosen)) < len(chosen):
            fault = "Two of the split's peers are the same node. Give each node once."
        elif None in chosen:
            fault = "The split gives layers to this machine, which cannot run them."
        else:
            teams = [tuple(members.index(each) for each in team if not isinstance(each, Peer)) for team, _ in wanted]
            if (fault := self._fault_in_teams(members, grouping, teams)) is None:
                ordered = with_head_first(teams)
                problem = grouped(self._problem(members, self._brief.least_tokens), grouping, ordered)
                shares = tuple(Share(ordered.index(team), n) for team, (_, n) in zip(teams, wanted, strict=True))
                if (fault := fault_in(problem, shares)) is None:
                    return self._layout(members, Solution(problem, shares, teams=ordered), is_split=True)
        if insist:
            raise UnavailableError(fault)
        return None

    async def _solve(
        self, members: list[Member | None], grouping: Grouping, live_tokens: Sequence[int], *, insist: bool = False
    ) -> Layout:
        brief, absent = self._brief, waiting_for(self._roster.absent)
        if not any(members):
            raise UnavailableError(absent or "Waiting for a node.")
        roomier = _ROOMY_CONTEXTS * brief.max_context, brief.max_context
        for tokens in (*(tokens for tokens in live_tokens if tokens > brief.least_tokens), brief.least_tokens):
            problem = self._problem(members, tokens)
            if solution := await asyncio.to_thread(solve_with_groups, problem, grouping, brief.strategy, roomier):
                layout = self._layout(members, solution, is_split=False)
                if insist and self._size > 1 and not layout.has_asked_group:
                    raise UnavailableError(f"{self._why_no_group(members, grouping)} {absent}".strip())
                return layout
        raise UnavailableError(f"{await asyncio.to_thread(why_unsolved, problem)} {absent}".strip())

    def _why_no_group(self, members: list[Member | None], grouping: Grouping) -> str:
        lending = tuple(index for index, member in enumerate(members) if member and member.offer.memory)
        if len(lending) < self._size:
            return f"A group of {self._size} needs {self._size - len(lending)} more."
        fault = self._fault_in_teams(members, grouping, [lending[: self._size]])
        return fault or f"No group of {self._size} has the memory for its slices. Raise --memory, or lower --quantize."

    def _fault_in_teams(self, members: list[Member | None], grouping: Grouping, teams: Sequence[Team]) -> str | None:
        for team in (team for team in teams if team[1:]):
            if len(kinds := {grouping.kinds[index] for index in team}) > 1 or None in kinds:
                present = filter(None, (members[index] for index in team))
                engines = ", ".join(f"{member.name} has {member.offer.engine}" for member in present)
                return (
                    f"A group's members must each lend memory, and have the same engine: {engines}. "
                    "The native engine can share layers across machines, and torch within one."
                )
            if grouping.link_of(team) is None:
                return " ".join(self.group_links.faults)
        return None

    def _grouping(self, members: list[Member | None], *, guesses: bool) -> Grouping:
        kinds = [_kind_of(member, is_asked=self._size > 1) if member else None for member in members]
        speeds = {tuple(map(members.index, team)): each for team, each in self._speeds.items() if {*team} <= {*members}}
        links = self.group_links.table(members, guesses=guesses)
        return replace(self._brief.grouping, kinds=kinds, links=links, speeds=speeds)

    def _problem(self, members: list[Member | None], tokens: int) -> Problem:
        return Problem(
            n_layers=self._brief.n_layers,
            machines=[replace(NOBODY, name=LOCAL) if member is None else _machine(member) for member in members],
            links=self.links.table([member for member in members if isinstance(member, Remote)]),
            cache_tokens=tokens,
            activation_bytes=self._brief.activation_bytes,
            joined_layers=self._brief.joined_layers,
        )

    def _layout(self, members: Sequence[Member | None], solution: Solution, *, is_split: bool) -> Layout:
        return Layout.of(self._brief.model_id, members, solution, is_split=is_split, size=self._size)


def _machine(member: Member) -> Machine:
    offer = member.offer
    return Machine(name=member.name, memory=offer.memory, bandwidth=offer.bandwidth, costs=offer.costs)


def _kind_of(member: Member, *, is_asked: bool) -> str | None:
    """An engine that groups devices has links of its own, which are not measured. So it is grouped only if asked."""
    offer = member.offer
    if offer.memory and offer.tensor_parallel == "machines":
        return offer.engine
    if offer.memory and offer.tensor_parallel == "devices" and is_asked:
        host = member.address.host if isinstance(member, Remote) and not member.address.is_loopback else LOCAL
        return f"{offer.engine} on {offer.costs.device.partition(':')[0]} of {host}"
    return None
