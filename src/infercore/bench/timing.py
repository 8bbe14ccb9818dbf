"""Time to first token and decode speed, from the times at which tokens arrived."""

import statistics
from collections.abc import Sequence
from typing import TypeAlias

from infercore.contract import ConfigError

Arrival: TypeAlias = tuple[int, float]
"""Which answer a token belongs to, and the seconds from the request to its arrival."""


def first_token_seconds(arrivals: Sequence[Arrival]) -> float:
    """The median over the answers."""
    return statistics.median(dict(reversed(arrivals)).values())


def decode_speed(arrivals: Sequence[Arrival]) -> float:
    """Tokens a second over all answers, once the last has begun and until the first ends.

    It is timed between two tokens of one answer, so that it counts whole steps.
    """
    answers = [answer for answer, _ in arrivals]
    firsts = {answer: index for index, answer in reversed(list(enumerate(answers)))}
    lasts = {answer: index for index, answer in enumerate(answers)}
    all_begun, end = max(firsts.values()), min(lasts.values())
    start = next((index for index in range(all_begun, end) if answers[index] == answers[end]), end)
    if start == end:
        raise ConfigError(
            f"The {len(firsts)} answers were never all decoding at once. Raise --new-tokens, or allow more --memory."
        )
    return (end - start) / (arrivals[end][1] - arrivals[start][1])
