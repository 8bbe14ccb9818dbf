"""The head's books on what the stages' caches hold."""

from collections.abc import Iterator

from infercore.contract import Fork
from infercore.runtime.sequence import Sequence


class KVCacheManager:
    """Counts positions and sequences against the stages' capacity, and records the forks and releases to send.

    A running sequence holds room for all its tokens. A finished one may stay, idle, in case a later
    prompt begins the same way, until its room is needed. A fork counts in full, shared or not.
    """

    def __init__(self, max_tokens: int, max_sequences: int) -> None:
        self.max_tokens = max_tokens
        self.max_sequences = max_sequences
        self.running_tokens = 0
        self.idle_tokens = 0
        self._running: dict[Sequence, int] = {}
        self._idle: dict[Sequence, int] = {}  # least recently used first
        self._forks: list[Fork] = []
        self._releases: list[str] = []

    def __iter__(self) -> Iterator[Sequence]:
        """Every sequence with a cache. The idle ones come first, since theirs can be taken without a copy."""
        yield from self._idle
        yield from self._running

    def can_admit(self, tokens: int) -> bool:
        return len(self._running) < self.max_sequences and self.running_tokens + tokens <= self.max_tokens

    def admit(self, sequence: Sequence, donor: Sequence | None, shared: int) -> None:
        """Make room for a sequence that `can_admit` allowed, starting with `shared` positions of `donor`."""
        size = len(sequence.tokens)
        if donor is not None:
            self._forks.append(Fork(donor.id, sequence.id, shared))
            if donor in self._idle:
                self._idle[donor] = self._idle.pop(donor)  # now the last to be evicted
                if shared >= donor.prompt_length - 1:  # the next turn of a chat, or a retry: it replaces the donor
                    self.release(donor)
        self._running[sequence] = size
        self.running_tokens += size
        self._evict()

    def grow(self, sequence: Sequence, drafts: int = 0) -> bool:
        """Make room for a running sequence's new tokens, unless the other running ones leave none.

        Its room never shrinks, since the stages keep rejected drafts until its next row.
        """
        extra = max(len(sequence.tokens) + drafts - self._running[sequence], 0)
        if self.running_tokens + extra > self.max_tokens:
            return False
        self._running[sequence] += extra
        self.running_tokens += extra
        self._evict()
        return True

    def park(self, sequence: Sequence) -> None:
        """Keep a finished sequence's cache for reuse."""
        size = self._running.pop(sequence)
        self._idle[sequence] = size
        self.running_tokens -= size
        self.idle_tokens += size

    def release(self, sequence: Sequence) -> None:
        self.running_tokens -= self._running.pop(sequence, 0)
        self.idle_tokens -= self._idle.pop(sequence, 0)
        self._releases.append(sequence.id)

    def take_changes(self) -> tuple[tuple[Fork, ...], tuple[str, ...]]:
        """Return the forks and releases that the next batch must carry."""
        changes = tuple(self._forks), tuple(self._releases)
        self._forks.clear()
        self._releases.clear()
        return changes

    def _evict(self) -> None:
        while (
            self.running_tokens + self.idle_tokens > self.max_tokens
            or len(self._running) + len(self._idle) > self.max_sequences
        ):
            self.release(next(iter(self._idle)))
