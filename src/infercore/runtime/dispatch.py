"""Chooses the replica for an answer. It does no I/O."""

from collections.abc import Sequence as Listed

from infercore.runtime.driver import Driver
from infercore.runtime.sequence import Sequence

# Sharing a pipeline with one more answer is taken to cost as much as computing this many prompt tokens. So a chat goes
# back to its cache, while a system prompt that everyone has soon spreads to every replica.
_TOKENS_AN_ANSWER = 64


def cheapest(drivers: Listed[Driver], sequence: Sequence) -> int:
    """Return the index of the one that holds the sequence's beginning, or else has the least to do.

    No cache is worth waiting in a queue for, while another replica could begin at once.
    """

    def cost(driver: Driver) -> tuple[int, bool, bool, int]:
        load, limits = driver.load, driver.limits
        return (
            max(sequence.max_length - limits.kv_tokens, 0),
            load >= driver.room,
            load >= limits.max_sequences,
            load * _TOKENS_AN_ANSWER - driver.cached_length(sequence),
        )

    return min(range(len(drivers)), key=lambda index: cost(drivers[index])) if len(drivers) > 1 else 0
