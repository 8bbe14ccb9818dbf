"""The plain path's recurrent state, a pair of tensors for each sequence and layer."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from infercore import Row
from infercore.models import GatedDeltaNetSpec
from infercore_torch.delta_rule import DeltaRule, State, Terms, convolve, scan, step

Recur: TypeAlias = Callable[[int, Tensor, Tensor, DeltaRule], Tensor]


class StateCache:
    """The state of sequences and snapshots alike. It cannot be cut, so a copy or a move ignores its `length`."""

    def __init__(self, layers: Mapping[int, GatedDeltaNetSpec], device: torch.device) -> None:
        self._layers, self._device = layers, device
        self._states: dict[str, dict[int, State]] = {}

    def recurrence(self, rows: Sequence[Row]) -> Recur:
        """Return the rows' `Caches.recur`."""
        for row in rows:
            if not row.start:
                self.renew(row.sequence_id)
        held, lengths = [self._states[row.sequence_id] for row in rows], [row.length for row in rows]

        def recur(layer: int, qkv: Tensor, rates: Tensor, rule: DeltaRule) -> Tensor:
            states = [each[layer] for each in held]
            pairs = zip(qkv[None].split(lengths, 1), states, strict=True)
            convolved = torch.cat([convolve(own, state.history, rule.conv) for own, state in pairs], 1)
            results, terms, first = [], Terms.of(convolved[0], rates, rule), 0
            for length, (_, matrices) in zip(lengths, states, strict=True):
                own, first = terms.part(slice(first, first + length)), first + length
                results.append(step(own, matrices) if length == 1 else scan(own, matrices[0]))
            return torch.cat(results)

        return recur

    def renew(self, name: str) -> None:
        """Give a sequence the state at position 0."""
        self.drop(name)
        self._states[name] = {layer: self._zeros(spec) for layer, spec in self._layers.items()}

    def views(self, name: str) -> list[Tensor]:
        return [tensor for state in self._states[name].values() for tensor in state]

    def copy(self, source: str, target: str, length: int) -> None:
        self.drop(target)
        self._states[target] = {layer: State(*map(torch.clone, each)) for layer, each in self._states[source].items()}

    def move(self, source: str, target: str, length: int) -> None:
        self._states[target] = self._states.pop(source)

    def drop(self, name: str) -> None:
        self._states.pop(name, None)

    def _zeros(self, spec: GatedDeltaNetSpec) -> State:
        return State(*(each.zero_() for each in State.empty(spec, 1, self._device)))
