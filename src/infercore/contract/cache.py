"""How a stage holds its cache, as far as the KV cache manager needs to know."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MemoryPool:
    """Memory that a stage's sequences and snapshots must fit in. The sizes are in any one unit.

    Attributes:
        token_size: What each cached position takes in the layers that keep every position.
        state_size: What each sequence and each snapshot takes, however long it is.
        window_token_size: What each of their last `window` positions takes as well.
    """

    capacity: int
    token_size: int = 0
    state_size: int = 0
    window: int = 0
    window_token_size: int = 0

    def state_of(self, length: int) -> int:
        """Return the size of the part of a sequence that a snapshot holds."""
        return self.state_size + self.window_token_size * min(length, self.window)


@dataclass(frozen=True, kw_only=True)
class CacheLayout:
    """The defaults describe a cache that can be cut anywhere, and whose forks are copies.

    Attributes:
        block_size: Positions are allocated this many at a time. `Capabilities.kv_tokens` leaves out one unfilled
            block for each of `max_sequences`, which the engine keeps in reserve.
        shares_blocks: Whether a fork takes no room for the whole blocks that it has in common with its source.
        spare_sequences: How many finished sequences may stay cached beyond `max_sequences`.
        trimmable_length: A sequence that has grown longer than this can go on only from its end, from 0, or from a
            snapshot. It is 0 with recurrent state, the shortest window with sliding windows, and otherwise None.
        pools: Limits beside `kv_tokens`. One sequence of that length fits in each.
    """

    block_size: int = 1
    shares_blocks: bool = False
    spare_sequences: int = 0
    trimmable_length: int | None = None
    pools: tuple[MemoryPool, ...] = ()

    def is_trimmable(self, length: int) -> bool:
        """Whether a sequence that has reached `length` can still be forked or rewound anywhere."""
        return self.trimmable_length is None or length <= self.trimmable_length


@dataclass(frozen=True)
class CachePart:
    """What is exported or imported at once: the positions from `start` to `end`, in the layers that keep every one.

    Attributes:
        start: A multiple of `CacheLayout.block_size`.
        is_state: The part is instead what a snapshot at `end` holds, the windows and the recurrent state. Only a cache
            with a `trimmable_length` is asked for one, and `start` is then `end`.
    """

    start: int
    end: int
    is_state: bool = False
