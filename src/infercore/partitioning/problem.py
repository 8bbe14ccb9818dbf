"""What a strategy is given, and what it returns."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from infercore.contract import Costs

HEAD = 0
"""The index of the machine that schedules."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`memory` is the bytes that it lends, and `bandwidth` the bytes of weights that it reads in a second."""

    name: str
    memory: int
    bandwidth: float
    costs: Costs

    def seconds(self, layers: int, *, last: bool) -> float:
        """How long one token takes in a stage here."""
        return (
            layers * max(self.costs.layer_bytes - self.costs.idle_bytes, 1) + last * self.costs.head_bytes
        ) / self.bandwidth


@dataclass(frozen=True)
class Link:
    """One way between two machines: the seconds that any message takes, and the bytes it carries in a second."""

    latency: float
    bandwidth: float


@dataclass(frozen=True)
class Share:
    """One stage: the index of a machine, and how many layers it runs."""

    machine: int
    layers: int


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model and the machines that could run it.

    Attributes:
        machines: The head comes first. It has the first stage or none.
        links: By the indexes of sender and receiver. A pair that is missing cannot be used.
        cache_tokens: How many positions every stage must be able to cache.
        activation_bytes: What one token takes between two stages.
    """

    n_layers: int
    machines: Sequence[Machine]
    links: Mapping[tuple[int, int], Link]
    cache_tokens: int
    activation_bytes: int

    def capacity(self, index: int, *, first: bool, last: bool) -> int:
        """The most layers that a machine can hold in such a stage."""
        machine = self.machines[index]
        room = machine.memory - machine.costs.memory(0, first=first, last=last)
        each = machine.costs.layer_bytes + self.cache_tokens * machine.costs.cache_bytes
        return min(max(room, 0) // max(each, 1), self.n_layers)

    def hop_seconds(self, sender: int, receiver: int, *, activations: bool = True) -> float:
        """How long one token takes to cross, which is infinite where there is no link."""
        if sender == receiver:
            return 0.0
        link = self.links.get((sender, receiver))
        return math.inf if link is None else link.latency + activations * self.activation_bytes / link.bandwidth

    def memory(self, shares: Sequence[Share]) -> list[int]:
        """The bytes that each stage needs."""
        return [
            self.machines[share.machine].costs.memory(
                share.layers, first=place == 0, last=place == len(shares) - 1, tokens=self.cache_tokens
            )
            for place, share in enumerate(shares)
        ]

    def stage_seconds(self, shares: Sequence[Share]) -> list[float]:
        """How long one token takes in each stage."""
        return [
            self.machines[share.machine].seconds(share.layers, last=place == len(shares) - 1)
            for place, share in enumerate(shares)
        ]

    def token_seconds(self, shares: Sequence[Share]) -> float:
        """The time from one token of an answer to the next."""
        return sum(self._legs(shares))

    def step_seconds(self, shares: Sequence[Share]) -> float:
        """The time between steps when the pipeline is full, which is that of its slowest stage or hop."""
        return max(self._legs(shares))

    def _legs(self, shares: Sequence[Share]) -> list[float]:
        route = [share.machine for share in shares]
        return [
            self.hop_seconds(HEAD, route[0], activations=False),
            *self.stage_seconds(shares),
            *(self.hop_seconds(sender, receiver) for sender, receiver in pairwise(route)),
            self.hop_seconds(route[-1], HEAD, activations=False),
        ]


@dataclass(frozen=True)
class Strategy:
    """One way to share the layers.

    Attributes:
        name: What users pass as `--strategy`.
        plan: A pure function that returns the stages in order, or None if the model does not fit.
        cost: What `plan` minimises. A working cluster changes its plan only for a clear gain in this.
            With None, it follows every change.
    """

    name: str
    plan: Callable[[Problem], Sequence[Share] | None]
    cost: Callable[[Problem, Sequence[Share]], float] | None = field(default=None, kw_only=True)
