"""The KV cache manager: which sequences and snapshots the stages hold, what a prompt reuses, and what is evicted."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from infercore.contract import Fork
from infercore.runtime.cache_usage import Allocation, CacheUsage
from infercore.runtime.plan import Limits
from infercore.runtime.prefix_index import Node, PrefixIndex
from infercore.runtime.prefix_reuse import Hit, best_hit, snapshot_positions, worth_waiting_for
from infercore.runtime.sequence import Sequence


@dataclass(eq=False)
class _Snapshot:
    """One with no `node` is for a sequence to go back to if its drafts are rejected."""

    length: int
    node: Node | None
    used: int
    is_saved: bool = False
    is_held: bool = False


class KVCacheManager:
    """It records the forks and releases that the stages must be sent.

    A running sequence has room for all its tokens. A finished one stays, idle, in case a later prompt begins the same
    way. Idle sequences and snapshots are evicted when their room is needed, the least recently used first.
    """

    def __init__(self, limits: Limits) -> None:
        self.usage = CacheUsage(limits.kv_tokens, limits.cache)
        self._limits, self._index = limits, PrefixIndex()
        self._allocations: dict[Sequence, Allocation] = {}
        self._idle: dict[Sequence, int] = {}  # with when each was last used, in that order
        self._snapshots: dict[str, _Snapshot] = {}  # in that order too
        self._in_use: list[str] = []  # by the rows of the last plan
        self._forks: list[Fork] = []
        self._releases: list[str] = []
        self._clock = count()

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._allocations)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._allocations

    @property
    def snapshots(self) -> list[str]:
        return list(self._snapshots)

    def snapshots_of(self, sequence: Sequence) -> dict[int, str]:
        """Return, by position, the snapshots of a sequence's tokens that the stages hold."""
        snapshots = ((name, self._snapshots[name]) for name in self._index.snapshots(sequence))
        return {snapshot.length: name for name, snapshot in snapshots if snapshot.is_saved}

    def cached_length(self, sequence: Sequence) -> int:
        """Return how many of a prompt's leading tokens some sequence has, or is computing."""
        return next((length for _, length in self._index.match(sequence.tokens, sequence.reusable)), 0)

    def look_up(self, sequence: Sequence) -> Hit | None:
        """Return what a waiting sequence can begin with, or None if it should wait for another to compute more."""
        if sequence.awaited is not None:
            other, length = sequence.awaited
            if other.cached < length and other in self._allocations and not other.finished:
                return None
        path = self._index.match(sequence.tokens, sequence.reusable)
        saved = {name: node.end for node, _ in path if (name := node.snapshot) and self._snapshots[name].is_saved}
        hit = best_hit(path, saved, self._limits.cache, spares_donor=sequence.spares_donor)
        sequence.awaited = worth_waiting_for(path, hit, self._limits.cache)
        return hit if sequence.awaited is None else None

    def admit(self, sequence: Sequence, hit: Hit, headroom: int) -> int | None:
        """Make room for a sequence, and return how many of its positions are supplied, or None if it does not fit."""
        size, donor = len(sequence.tokens), hit.donor
        if len(self._allocations) - len(self._idle) >= self._limits.max_sequences:
            return None
        shared = self.usage.already_running(self._allocations[donor], hit.length) if donor else 0
        states = [size] if hit.snapshot is None or self._snapshots[hit.snapshot].is_held else [size, hit.length]
        if not self.usage.can_hold(size + headroom - shared, states):
            is_alone = len(self._allocations) == len(self._idle)  # with only room for itself, it must start cold
            return self.admit(sequence, Hit(), headroom) if is_alone and hit.snapshot else None
        source = None if donor is None else self._allocations[donor]
        self._allocations[sequence] = self.usage.allocate(size, source, hit.length)
        sequence.restore = hit.snapshot
        if self._limits.fork:
            self._index.insert(sequence, size)
            sequence.snapshot_at = snapshot_positions(sequence, hit, self._limits.cache)
        if hit.snapshot is not None:
            self._hold(hit.snapshot)
        if donor is not None:
            self._forks.append(Fork(donor.id, sequence.id, hit.length))
            sequence.origins = (donor.id, hit.snapshot) if hit.snapshot else (donor.id,)
            if hit.replaces_donor:
                self.release(donor)
            elif self._idle.pop(donor, None) is not None:
                self._idle[donor] = next(self._clock)
        self._evict()
        return hit.length

    def grow(self, sequences: list[Sequence], drafts: int = 0) -> bool:
        """Make room for running sequences' new tokens, unless the running ones leave too little for all of them."""
        allocations = self._allocations
        sizes = [len(sequence.tokens) + drafts for sequence in sequences]
        if fits := self.usage.grow([allocations[sequence] for sequence in sequences], sizes):
            self._evict()
        return fits

    def park(self, sequence: Sequence) -> None:
        """Keep a finished sequence's cache for reuse."""
        self._abandon_restore(sequence)
        self._drop(self._index.insert(sequence, sequence.cached))
        if (name := next(self._index.snapshots(sequence), None)) is not None:
            self._touch(name)
        self.usage.park(self._allocations[sequence])
        self._idle[sequence] = next(self._clock)
        self._evict()

    def release(self, sequence: Sequence) -> None:
        self._abandon_restore(sequence)
        self._drop(self._index.remove(sequence))
        self.usage.free(self._allocations.pop(sequence))
        self._idle.pop(sequence, None)
        self._releases.append(sequence.id)

    def distrust(self, names: tuple[str, ...]) -> None:
        """Evict the idle sequences and the snapshots with these names, since a fork of them has failed."""
        for sequence in [each for each in self._idle if each.id in names]:
            self.release(sequence)
        self._drop([name for name in names if name in self._snapshots and not self._snapshots[name].is_held])

    def save(self, sequence: Sequence, position: int, *, for_drafts: bool = False) -> str | None:
        """Return the name for a new snapshot that a row at `position` saves, unless there is one or it has no room."""
        node = None if for_drafts else self._index.node_at(sequence, position)
        if (node and node.snapshot) or not self.usage.can_hold(0, [position]):
            return None
        name = f"snapshot-{(now := next(self._clock))}"
        self._snapshots[name] = _Snapshot(position, node, now)
        self.usage.count_state(position, total=1)
        self._hold(name)
        if node is None:
            sequence.restore = self._in_use.pop()  # it is held until the drafts are settled
        else:
            node.snapshot = name
        self._evict()
        return name

    def settle(self, name: str, *, is_saved: bool) -> None:
        """The row that was to save a snapshot has come back."""
        if not is_saved:
            self._drop([name])
        elif name in self._snapshots:
            self._snapshots[name].is_saved = True

    def take_restore(self, sequence: Sequence) -> str | None:
        """Return the snapshot that a sequence's next row must go back to, if there is one."""
        name, sequence.restore = sequence.restore, None
        if name is not None and self._snapshots[name].node is None:
            self._in_use.append(name)
        return name

    def accept_drafts(self, sequence: Sequence) -> None:
        """All of a row's drafts were right, so it need not go back."""
        self._abandon_restore(sequence)

    def begin_step(self) -> None:
        """A batch's releases come before its rows, so only now may the last plan's snapshots go."""
        while self._in_use:
            if snapshot := self._snapshots.get(name := self._in_use.pop()):
                snapshot.is_held = False
                self.usage.count_state(snapshot.length, held=-1)
                self._drop([name] if snapshot.node is None else [])

    def take_changes(self) -> tuple[tuple[Fork, ...], tuple[str, ...]]:
        """Return the forks and releases that the next batch must carry."""
        changes = tuple(self._forks), tuple(self._releases)
        self._forks.clear()
        self._releases.clear()
        return changes

    def _abandon_restore(self, sequence: Sequence) -> None:
        name, sequence.restore = sequence.restore, None
        self._drop([name] if name else [])

    def _hold(self, name: str) -> None:
        if not (snapshot := self._touch(name)).is_held:
            snapshot.is_held = True
            self.usage.count_state(snapshot.length, held=1)
            self._in_use.append(name)

    def _touch(self, name: str) -> _Snapshot:
        self._snapshots[name] = snapshot = self._snapshots.pop(name)
        snapshot.used = next(self._clock)
        return snapshot

    def _drop(self, names: list[str]) -> None:
        for name in names:
            if (snapshot := self._snapshots.pop(name, None)) is not None:
                self.usage.count_state(snapshot.length, total=-1, held=-snapshot.is_held)
                if snapshot.node is not None:
                    snapshot.node.snapshot = None
                self._releases.append(name)

    def _evict(self) -> None:
        most = self._limits.max_sequences + self._limits.cache.spare_sequences
        while len(self._allocations) > most or self.usage.is_over:
            loose = ((name, each.used) for name, each in self._snapshots.items() if not each.is_held)
            name, snapshot_used = next(loose, (None, 0)) if self.usage.full_pools() else (None, 0)
            sequence, used = next(iter(self._idle.items()), (None, 0))
            if sequence is not None and (name is None or used < snapshot_used):
                self.release(sequence)
            else:
                assert name is not None  # what is held always fits
                self._drop([name])
