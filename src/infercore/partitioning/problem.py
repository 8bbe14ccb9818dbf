"""What a strategy is given, and what it returns."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from infercore.contract import Array, Costs

HEAD = 0
"""The index of the machine that schedules."""


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`memory` is the bytes that it lends, and `bandwidth` the bytes of weights that it reads in a second."""

    name: str
    memory: int
    bandwidth: float
    costs: Costs

    def seconds(self, layers: int | range, *, last: bool) -> float:
        """How long one token takes in a stage here. Given only a count, each layer is as large as the largest."""
        if isinstance(layers, range):
            read = sum(self.costs.layer(index).read_bytes for index in layers)
        else:
            read = layers * max(self.costs.layer_bytes - self.costs.idle_bytes, 1)
        return (read + last * self.costs.head_bytes) / self.bandwidth

    def layer_seconds(self, n_layers: int) -> Array:
        """The same for each of the model's layers."""
        read = [float(layer.read_bytes) for layer in self.costs.layers or [self.costs.layer(0)]]
        return np.broadcast_to(np.divide(read, self.bandwidth), n_layers)


@dataclass(frozen=True)
class Link:
    """One way between two machines: the seconds that any message takes, and the bytes it carries in a second."""

    latency: float
    bandwidth: float

    @classmethod
    def worst(cls, links: Collection["Link"]) -> "Link":
        return cls(max(link.latency for link in links), min(link.bandwidth for link in links))


@dataclass(frozen=True)
class Share:
    """One stage: the index of a machine, and how many layers it runs."""

    machine: int
    layers: int


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A model and the machines that could run it.

    Attributes:
        machines: The head node comes first. It has the first stage or none.
        links: By the indexes of sender and receiver. A pair that is missing cannot be used.
        cache_tokens: How many positions every stage must be able to cache.
        activation_bytes: What one token takes between two stages.
        joined_layers: Those that must be in the same stage as the layer before them.
    """

    n_layers: int
    machines: Sequence[Machine]
    links: Mapping[tuple[int, int], Link]
    cache_tokens: int
    activation_bytes: int
    joined_layers: frozenset[int] = frozenset()

    def capacity(self, index: int, *, first: bool, last: bool) -> int:
        """How many layers a machine is sure to hold in such a stage. Of unequal layers, a middle one may hold more."""
        machine, sizes = self.machines[index], self._layer_bytes[index]
        taken = sizes if first else sizes[::-1] if last else np.sort(sizes)[::-1]
        return int((taken.cumsum() <= machine.memory - machine.costs.memory(0, first=first, last=last)).sum())

    def fits(self, index: int) -> Array:
        """`[start, end]` tells whether a machine can have the stage of the layers from `start` up to `end`."""
        machine, cuts = self.machines[index], np.arange(self.n_layers + 1)
        totals = np.concatenate([[0], self._layer_bytes[index].cumsum()])

        def reach(*, last: bool) -> Array:
            """For each start, the highest of `totals` that the stage can end at."""
            first, later = (machine.costs.memory(0, first=each, last=last) for each in (True, False))
            most: Array = totals + machine.memory - np.where(cuts == 0, first, later)
            return most

        possible: Array = totals <= reach(last=False)[:, None]
        possible[:, -1] = totals[-1] <= reach(last=True)
        possible[np.tri(len(cuts), dtype=bool)] = False
        possible[list(self.joined_layers)] = possible[:, list(self.joined_layers)] = False
        return possible

    def hop_seconds(self, sender: int, receiver: int, *, activations: bool = True) -> float:
        """How long one token takes to cross, which is infinite where there is no link."""
        if sender == receiver:
            return 0.0
        link = self.links.get((sender, receiver))
        return math.inf if link is None else link.latency + activations * self.activation_bytes / link.bandwidth

    def memory(self, shares: Sequence[Share]) -> list[int]:
        """The bytes that each stage needs."""
        return [
            self.machines[share.machine].costs.stage_memory(layers, self.n_layers, self.cache_tokens)
            for share, layers in zip(shares, layers_of(shares), strict=True)
        ]

    def stage_seconds(self, shares: Sequence[Share]) -> list[float]:
        """How long one token takes in each stage."""
        return [
            self.machines[share.machine].seconds(layers, last=layers.stop == self.n_layers)
            for share, layers in zip(shares, layers_of(shares), strict=True)
        ]

    def token_seconds(self, shares: Sequence[Share]) -> float:
        """The time from one token of an answer to the next."""
        return sum(self._legs(shares))

    def step_seconds(self, shares: Sequence[Share]) -> float:
        """The time between steps when the pipeline is full, which is that of its slowest stage or hop."""
        return max(self._legs(shares))

    @cached_property
    def _layer_bytes(self) -> list[Array]:
        """What each layer takes on each machine."""
        listed = (machine.costs.layers or [machine.costs.layer(0)] for machine in self.machines)
        sizes = ([float(layer.memory(self.cache_tokens)) for layer in layers] for layers in listed)
        return [np.broadcast_to(each, self.n_layers) for each in sizes]

    def _legs(self, shares: Sequence[Share]) -> list[float]:
        route = [share.machine for share in shares]
        return [
            self.hop_seconds(HEAD, route[0], activations=False),
            *self.stage_seconds(shares),
            *(self.hop_seconds(sender, receiver) for sender, receiver in pairwise(route)),
            self.hop_seconds(route[-1], HEAD, activations=False),
        ]


def layers_of(shares: Sequence[Share]) -> list[range]:
    """Return the layers that each stage runs."""
    return [range(start, end) for start, end in pairwise(accumulate((each.layers for each in shares), initial=0))]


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
