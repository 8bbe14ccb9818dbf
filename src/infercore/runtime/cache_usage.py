"""KV cache accounting: how much of the stages' memory the sequences and snapshots take."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from infercore.contract import CacheLayout, MemoryPool


@dataclass(eq=False, slots=True)
class _Block:
    users: int
    running_users: int


@dataclass(eq=False, slots=True)
class Allocation:
    """Room for `size` positions of one sequence, of which the first are in `blocks` that a fork has shared."""

    size: int
    is_running: bool = True
    blocks: list[_Block] = field(default_factory=list)


class CacheUsage:
    """It follows the forks, as the engines' own block tables do, so a shared block counts once.

    What is `held` cannot be evicted: the running sequences, and the snapshots that a row is about to use.

    Attributes:
        tokens: The positions of all sequences.
        running_tokens: Those that some running sequence has.
    """

    def __init__(self, kv_tokens: int, layout: CacheLayout) -> None:
        self.tokens = self.running_tokens = 0
        self._kv_tokens, self._block, self._pools = kv_tokens, layout.block_size, layout.pools
        self._shares = layout.shares_blocks
        self._window = max((pool.window for pool in layout.pools), default=0)
        self._states, self._held_states = [0] * len(self._pools), [0] * len(self._pools)

    @property
    def is_over(self) -> bool:
        return self.tokens > self._kv_tokens or (bool(self._pools) and any(self.full_pools()))

    def full_pools(self) -> list[MemoryPool]:
        pairs = zip(self._pools, self._states, strict=True)
        return [pool for pool, states in pairs if pool.token_size * self.tokens + states > pool.capacity]

    def can_hold(self, tokens: int, states: Iterable[int] = (), instead_of: Iterable[int] = ()) -> bool:
        """Whether so many more positions fit, with states of these lengths, once all that is not held is evicted."""
        tokens, added, removed = tokens + self.running_tokens, list(states), list(instead_of)
        return tokens <= self._kv_tokens and all(
            pool.token_size * tokens + held + sum(map(pool.state_of, added)) - sum(map(pool.state_of, removed))
            <= pool.capacity
            for pool, held in zip(self._pools, self._held_states, strict=True)
        )

    def already_running(self, donor: Allocation, length: int) -> int:
        """Return how many of a fork's `length` positions would add nothing to `running_tokens`."""
        count = length // self._block * self._shares
        if not donor.is_running:
            count = sum(block.running_users > 0 for block in donor.blocks[:count])
        return count * self._block

    def allocate(self, size: int, donor: Allocation | None, length: int) -> Allocation:
        """Count a new sequence that begins with `length` positions of any `donor`."""
        allocation = Allocation(size)
        if donor is not None and self._shares:
            count = length // self._block
            donor.blocks += [_Block(1, int(donor.is_running)) for _ in range(count - len(donor.blocks))]
            allocation.blocks = donor.blocks[:count]
        self._count(allocation, 1)
        return allocation

    def grow(self, allocations: list[Allocation], sizes: list[int]) -> bool:
        """Raise each running sequence's room to its size, unless together they do not fit. No room shrinks."""
        growing = [(each, size) for each, size in zip(allocations, sizes, strict=True) if size > each.size]
        extra = sum([size - each.size for each, size in growing])
        short = [(each.size, size) for each, size in growing if each.size < self._window] if self._window else []
        if not self.can_hold(extra, (new for _, new in short), (old for old, _ in short)):
            return False
        for old, new in short:
            self.count_state(old, total=-1, held=-1)
            self.count_state(new, total=1, held=1)
        for each, size in growing:
            each.size = size
        self.tokens += extra
        self.running_tokens += extra
        return True

    def park(self, allocation: Allocation) -> None:
        self._count(allocation, -1)
        allocation.is_running = False
        allocation.size += -allocation.size % self._block  # the engines' reserve is only for running sequences
        self._count(allocation, 1)

    def free(self, allocation: Allocation) -> None:
        self._count(allocation, -1)

    def count_state(self, length: int, *, total: int = 0, held: int = 0) -> None:
        """Add or take away the windows and the state that a sequence or a snapshot of `length` has."""
        for index, pool in enumerate(self._pools):
            self._states[index] += total * pool.state_of(length)
            self._held_states[index] += held * pool.state_of(length)

    def _count(self, allocation: Allocation, sign: int) -> None:
        running, edge = sign * allocation.is_running, int(sign > 0)
        own = allocation.size - self._block * len(allocation.blocks)
        changed = changed_running = 0  # blocks that gain their first user, or lose their last
        for block in allocation.blocks:
            block.users += sign
            block.running_users += running
            changed += block.users == edge
            changed_running += block.running_users == edge
        self.tokens += sign * (own + self._block * changed)
        self.running_tokens += running * (own + self._block * changed_running)
        self.count_state(allocation.size, total=sign, held=running)
