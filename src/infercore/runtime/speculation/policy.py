"""How many tokens to draft. It goes by counts and never by the clock, so the same requests make the same batches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, islice, repeat
from operator import mul

from infercore.runtime.speculation.lookup import Lookup

MAX_DRAFTS = 15
_MARGIN = 1.25  # costs are only estimates, so a draft must promise this much more than it takes
_FIRST_RATE, _PACE, _FORGETTING = 0.7, 0.08, 0.01
# What drafts take from an engine that runs ahead, in steps: the pass that it has begun, or else only the host's time,
# which is no longer hidden behind the device's.
_WASTED_PASS, _HOST_TIME = 1.0, 0.3


@dataclass
class Speculation:
    """A draft model's step takes `model_cost`, where the served model's takes 1. Its context is `model_reach`."""

    model_cost: float = 0
    model_reach: int = 0


@dataclass(frozen=True)
class Load:
    """A step before any drafts: `rows` that decode, and `positions` in all. Each further position takes `cost`.

    Attributes:
        context: What each position of a decoding row takes besides, to read that row's cache.
    """

    rows: int
    positions: int
    cost: float
    context: float = 0

    @property
    def has_room_for_drafts(self) -> bool:
        """Whether a draft that is certain would pay. In a full batch none does, and looking for one takes time."""
        return self.rows > 0 and best_length([1], self, 1)[0] > 0


class Drafter:
    """Chooses one sequence's drafts.

    Attributes:
        asks_model: The last draft was only places, for the draft model to fill.
        gain: How many of the last draft's tokens are expected to be accepted.
    """

    def __init__(self, tokens: list[int], speculation: Speculation) -> None:
        self.asks_model, self.gain = False, 0.0
        self._tokens, self._lookup, self._speculation = tokens, Lookup(tokens), speculation
        self._model_rate = _FIRST_RATE

    def draft(self, load: Load, most: int) -> list[int]:
        count, speed = best_length(self._lookup.chances(), load, most)
        self.asks_model, self.gain = False, _gain(self._lookup.chances(), count)
        if (most := min(most, self._speculation.model_reach - len(self._tokens))) > 0:
            self._model_rate += _FORGETTING * (_FIRST_RATE - self._model_rate)  # or once given up, it would stay so
            places, model_speed = best_length(repeat(self._model_rate), load, most, self._speculation.model_cost)
            if model_speed > speed:
                self.asks_model, self.gain = True, _gain(repeat(self._model_rate), places)
                return [*self._lookup.draft(min(count, places)), *[0] * places][:places]
        return self._lookup.draft(count)

    def learn(self, drafted: int, accepted: int) -> None:
        for is_right in [True] * accepted + [False] * (accepted < drafted) if self.asks_model else ():
            self._model_rate += _PACE * (is_right - self._model_rate)


def best_length(chances: Iterable[float], load: Load, most: int, making: float = 0) -> tuple[int, float]:
    """Return the length that gives the most tokens in a given time if every row does likewise, and that speed."""
    count, expected, survival = 0, 1.0, 1.0
    spent = 1 + load.cost * (load.positions - 1) + load.context * load.rows
    price = (load.cost + load.context) * load.rows + making * (1 + load.cost * (load.rows - 1))
    for chance in islice(chances, max(min(most, MAX_DRAFTS), 0)):
        survival *= chance
        if survival * spent <= _MARGIN * price * expected:
            break
        count, expected, spent = count + 1, expected + survival, spent + price
    return count, expected / spent


def beats_run_ahead(gain: float, rows: int, *, is_under_way: bool) -> bool:
    """Whether a step's drafts, which promise `gain` tokens in all, make up for the run-ahead that all `rows` lose."""
    return gain > rows * (_WASTED_PASS if is_under_way else _HOST_TIME)


def _gain(chances: Iterable[float], count: int) -> float:
    return math.fsum(accumulate(islice(chances, count), mul))
