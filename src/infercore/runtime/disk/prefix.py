"""The disk cache's policy for one prompt: what is restored for it, and what is saved of it. It does no I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from infercore.runtime.disk.entries import Chain, Entry
from infercore.runtime.prefix_reuse import Hit
from infercore.runtime.sequence import Sequence

SHORTEST = 512
"""A shorter prefix is not worth the disk."""

_WORTH_A_RESTORE = 64  # tokens beyond what memory has
_WORTH_A_TURN = 128  # tokens beyond the snapshot before it, since one weighs as much as thousands


@dataclass(eq=False)
class Prefix:
    """A long prompt, from its arrival until all of it has been exported.

    Attributes:
        used_ns: When it arrived.
        trusted: Entries that end after this position are computed and written again, whether or not they are there.
        restored: The entries that are to be imported for it, or have been.
        has_failed: One of its entries could not be saved, so the later ones would be of no use.
    """

    sequence: Sequence
    chain: Chain
    needs_state: bool
    used_ns: int
    trusted: int
    restored: list[Entry] = field(default_factory=list)
    exported: set[Entry] = field(default_factory=set)
    has_failed: bool = False
    _passing: frozenset[int] = frozenset()  # where it takes snapshots that no later prompt needs on disk

    @property
    def states(self) -> list[Entry]:
        """Its snapshots that are worth keeping. Those from its last breakpoint on are its conversation's alone."""
        sequence, last = self.sequence, self.sequence.prompt_length - 1
        breakpoints = [min(each, last) for each in sequence.breakpoints]
        positions = {*breakpoints, *sequence.snapshot_at - self._passing} if self.needs_state else set()
        turn = breakpoints[-1] if breakpoints else last
        return [
            self.chain.state_at(at, "turn" if at >= turn else "state") for at in positions if SHORTEST <= at <= last
        ]

    def extend(self, hit: Hit, stored: Collection[Entry]) -> Hit:
        """Return what the prompt begins with, given what memory and the disk have."""
        limit = min(self.sequence.reusable, self.trusted)
        entries = self.chain.longest(stored, limit, needs_state=self.needs_state)
        self._passing, self.restored = frozenset([hit.matched] * hit.replaces_donor), []
        hit = replace(hit, matched=max(hit.matched, self.chain.matched(stored, limit)), is_for_disk=True)
        if not entries or (length := entries[-1].end) < hit.length + _WORTH_A_RESTORE:
            return hit
        forked = self.chain.matched(entries, hit.length)  # memory supplies whole blocks, and needs no snapshot for that
        self._passing |= {length}
        self.restored = [each for each in entries if each.end > forked]
        return replace(hit, donor=hit.donor if forked else None, length=forked, snapshot=None, stored=length)

    def distrust(self, position: int) -> None:
        """What the disk has beyond `position` has failed it."""
        self.trusted, self.restored = min(self.trusted, position), []

    def lacks(self, entry: Entry, stored: Collection[Entry]) -> bool:
        """Whether one of its entries is still to be saved."""
        return not self.has_failed and entry not in self.exported and (entry.end > self.trusted or entry not in stored)

    def due(self, stored: Collection[Entry], snapshots: Mapping[int, str]) -> list[Entry]:
        """Return, in order, what is to be exported now. `snapshots` has those that the stages hold, by position."""
        computed = min(self.sequence.cached, self.sequence.prompt_length)
        entries = [*self.chain.blocks, *(each for each in self.states if each.end in snapshots)]
        lacking = (each for each in entries if each.end <= computed and self.lacks(each, stored))
        return sorted(each for each in lacking if each.kind != "turn" or self._is_worth_it(each, stored))

    def replaced_by(self, entry: Entry, stored: Collection[Entry]) -> list[Entry]:
        """Return the earlier turns' snapshots that are not needed once `entry` is written."""
        earlier = self.chain.states_among(stored, entry.end - 1) if entry.kind == "turn" else []
        return [each for each in earlier if each.kind == "turn" and each not in self.states]

    def _is_worth_it(self, turn: Entry, stored: Collection[Entry]) -> bool:
        others = [*self.chain.states_among(stored, self.trusted), *self.states]
        return not any(0 < turn.end - each.end < _WORTH_A_TURN for each in others)
