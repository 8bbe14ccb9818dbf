"""Which members run which layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

from infercore.cluster.head.member import Member
from infercore.cluster.head.remote import Remote
from infercore.contract import Shard
from infercore.partitioning.groups import Group
from infercore.partitioning.problem import layers_of
from infercore.partitioning.solving import TOLERANCE, Solution


@dataclass(frozen=True)
class PlannedStage:
    """One member, or a group with its leader first."""

    shard: Shard
    members: tuple[Member, ...]
    shares: tuple[int, ...] = (1,)

    @property
    def is_group(self) -> bool:
        return len(self.members) > 1

    @property
    def fractions(self) -> list[float]:
        """Each member's share, as a part of 1."""
        return [share / sum(self.shares) for share in self.shares]

    @property
    def name(self) -> str:
        return " + ".join(member.name for member in self.members)

    def __str__(self) -> str:
        shares = f" (shares {':'.join(map(str, self.shares))})" * self.is_group
        return f"{self.shard.start_layer} to {self.shard.end_layer} on {self.name}{shares}"


@dataclass(frozen=True)
class Layout:
    """`is_split` tells whether it is the one that the user wrote, and `has_asked_group` whether it has such a group."""

    stages: tuple[PlannedStage, ...]
    solution: Solution
    is_split: bool
    has_asked_group: bool = False

    @classmethod
    def of(
        cls, model_id: str, members: Sequence[Member | None], solution: Solution, *, is_split: bool, size: int | None
    ) -> "Layout":
        """`members` are the real machines. `size` is the one that was asked of a group."""
        problem, stages = solution.problem, []
        for share, layers in zip(solution.shares, layers_of(solution.shares), strict=True):
            machine = problem.machines[share.machine]
            team = solution.teams[share.machine] if solution.teams else (share.machine,)
            stages.append(
                PlannedStage(
                    Shard(model_id, layers.start, layers.stop - 1, problem.n_layers),
                    tuple(filter(None, (members[index] for index in team))),  # one that is absent lends no memory
                    machine.shares if isinstance(machine, Group) else (1,),
                )
            )
        return cls(
            tuple(stages), solution, is_split, any(each.is_group and len(each.members) == size for each in stages)
        )

    @property
    def members(self) -> list[Member]:
        return [member for stage in self.stages for member in stage.members]

    @property
    def leaders(self) -> list[Member]:
        """The member of each stage that steps pass through."""
        return [stage.members[0] for stage in self.stages]

    @property
    def hops(self) -> list[tuple[Member, Remote]]:
        """The links from node to node that steps take."""
        return list(pairwise(member for member in self.leaders if isinstance(member, Remote)))

    @property
    def group_links(self) -> list[tuple[Member, Remote]]:
        pairs = (pair for stage in self.stages for pair in combinations(stage.members, 2))
        return [(first, second) for first, second in pairs if isinstance(second, Remote)]

    @property
    def token_seconds(self) -> float:
        return self.solution.problem.token_seconds(self.solution.shares)

    def needs(self) -> Iterator[list[int]]:
        """Yield the bytes that each member of each stage takes, with a full cache."""
        problem = self.solution.problem
        for share, stage in zip(self.solution.shares, self.stages, strict=True):
            machine = problem.machines[share.machine]
            machines = machine.members if isinstance(machine, Group) else [machine]
            yield [
                each.costs.stage_memory(stage.shard.layers, problem.n_layers, problem.cache_tokens) for each in machines
            ]

    def improves_on(self, current: "Layout") -> bool:
        if current.is_split or self.stages == current.stages:
            return False
        if self.is_split or self.has_asked_group != current.has_asked_group:
            return self.is_split or self.has_asked_group
        new, old = self.solution.cost, current.solution.cost
        if new is None or old is None:
            return True
        is_roomier = self.solution.problem.cache_tokens > current.solution.problem.cache_tokens
        return new < old * TOLERANCE if is_roomier else new * TOLERANCE < old

    def __str__(self) -> str:
        return ", ".join(map(str, self.stages))
