"""How much memory each model of a pool is given, and which ones make room for another. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from infercore.contract import Costs
from infercore.engine.config import SHORTEST_USEFUL_CONTEXT
from infercore.plugins.configs import ModelConfig

_USUAL_TOKENS, _USUAL_POOLED_TOKENS = 8192, 2048
_USUAL_SEQUENCES = 4


@dataclass(frozen=True)
class Need:
    """The bytes of a model with its KV cache: the `least` that it runs in, the `usual`, and the `most` of use."""

    least: int
    usual: int
    most: int

    def grant(self, budget: int) -> int:
        """Its cache takes no more than half of what is left, so that a long context does not evict all the others."""
        return min(self.usual, max(self.least, (self.least + budget) // 2))


@dataclass(frozen=True)
class Resident:
    """A model that holds `memory`. `last_asked` is when its latest request began."""

    memory: int
    is_idle: bool
    last_asked: float


def need_of(costs: Costs, n_layers: int, config: ModelConfig, *, pools: bool, keeps_context: bool) -> Need:
    """A model that `keeps_context` does not run with a shorter one."""
    context, layers = config.max_context, [costs.layer(index) for index in range(n_layers)]

    def holding(sequences: int, length: int) -> int:
        each = sum(layer.memory(length) - layer.weight_bytes - layer.reserved_bytes for layer in layers)
        return costs.stage_memory(range(n_layers), n_layers, length) + (sequences - 1) * each

    tokens = _USUAL_POOLED_TOKENS if pools else _USUAL_TOKENS
    most = holding(config.max_sequences, context)
    several = holding(_USUAL_SEQUENCES, min(context, tokens // _USUAL_SEQUENCES))
    usual = max(holding(1, context), several, holding(min(tokens // context, config.max_sequences), context))
    least = holding(1, context if keeps_context or pools else min(context, SHORTEST_USEFUL_CONTEXT))
    return Need(least, min(usual, most), most)


def lent_memory(grants: Sequence[int], budget: int, *, is_open_ended: bool) -> int:
    """Return what a head node keeps from its own layers, for the other models. The largest must fit."""
    half = budget // 2
    return min(max([half if is_open_ended else min(sum(grants), half), *grants]), budget)


def victims(residents: Sequence[Resident], wanted: int, budget: int) -> list[int]:
    """Return the indexes of those that must leave: the idle ones first, and the least recently asked of them."""
    order = sorted(range(len(residents)), key=lambda i: (not residents[i].is_idle, residents[i].last_asked))
    excess, chosen = sum(each.memory for each in residents) + wanted - budget, []
    for index in order:
        if excess > 0:
            chosen.append(index)
            excess -= residents[index].memory
    for index in reversed(chosen.copy()):  # a large one may have made a small one's leaving needless
        if excess + residents[index].memory <= 0:
            chosen.remove(index)
            excess += residents[index].memory
    return chosen
