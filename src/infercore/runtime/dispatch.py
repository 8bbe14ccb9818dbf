"""Chooses the replica for an answer. It does no I/O."""

from collections.abc import Sequence as Listed
from itertools import chain, islice

from infercore.runtime.scheduler import Scheduler
from infercore.runtime.sequence import Sequence

# Sharing a pipeline with one more answer is taken to cost as much as computing this many prompt tokens. So a chat goes
# back to its cache, while a system prompt that everyone has soon spreads to every replica.
_TOKENS_AN_ANSWER = 64
_NEWEST_WAITING = 8


def cheapest(schedulers: Listed[Scheduler], sequence: Sequence) -> int:
    """Return the index of the one that holds the sequence's beginning, or else has the least to do.

    No cache is worth waiting in a queue for, while another replica could begin at once.
    """

    def cost(scheduler: Scheduler) -> tuple[int, bool, bool, int]:
        load, limits = scheduler.load, scheduler.limits
        return (
            max(sequence.max_length - limits.kv_tokens, 0),
            load >= scheduler.room,
            load >= limits.max_sequences,
            load * _TOKENS_AN_ANSWER - _held(scheduler, sequence),
        )

    return min(range(len(schedulers)), key=lambda index: cost(schedulers[index])) if len(schedulers) > 1 else 0


def _held(scheduler: Scheduler, sequence: Sequence) -> int:
    """How many of its leading tokens are cached there, or are about to be."""
    others = chain(scheduler.cache_manager, islice(reversed(scheduler.waiting), _NEWEST_WAITING))
    shared = (sequence.shared_prefix(other, min(sequence.reusable, len(other.tokens))) for other in others)
    return max(shared, default=0) if scheduler.limits.fork else 0
