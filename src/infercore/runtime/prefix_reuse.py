"""Prefix caching's policy: which cache a prompt begins from, when it waits for one, and where snapshots are taken."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias

from infercore.contract import CacheLayout
from infercore.runtime.prefix_index import Node
from infercore.runtime.sequence import Sequence

Path: TypeAlias = list[tuple[Node, int]]
"""What `PrefixIndex.match` returns."""

# Waiting for another's prefill, or ending a chunk early for a snapshot, must save this many tokens.
_WORTH_A_STEP = 16
_INTERVAL = 8192  # a snapshot weighs as much as the KV cache of a few thousand tokens
_CANDIDATES = 64  # of a node's holders, which for a common system prompt are all the sequences


@dataclass(frozen=True)
class Hit:
    """A fork of `donor` supplies `length` positions, if need be with a `snapshot`.

    Attributes:
        matched: How many leading tokens any sequence has in common with the prompt. It branches off there.
        replaces_donor: The prompt is the donor's next turn or a retry, and takes over its cache with no copy.
        stored: The disk cache supplies the positions from `length` up to here, with any state.
        is_for_disk: The disk cache saves the prompt. It needs snapshots even of windows that are not yet full.
    """

    donor: Sequence | None = None
    length: int = 0
    snapshot: str | None = None
    matched: int = 0
    replaces_donor: bool = False
    stored: int = 0
    is_for_disk: bool = False


def best_hit(path: Path, snapshots: Mapping[str, int], layout: CacheLayout, *, spares_donor: bool = False) -> Hit:
    """`snapshots` has the position of each that lies on the path, the deepest first."""
    best = Hit()
    for node, matched in path:
        if matched <= best.length:
            break
        for donor in _newest(node):
            length, snapshot = min(donor.cached, matched), None
            is_at_its_end = donor.finished and donor.reach == length
            if not (is_at_its_end or layout.is_trimmable(donor.reach)):
                snapshot, length = next((pair for pair in snapshots.items() if pair[1] <= length), (None, 0))
            replaces = donor.finished and matched >= min((donor.prompt_length - 1, *donor.breakpoints[-1:]))
            replaces &= not spares_donor
            if length and (length, replaces) > (best.length, best.replaces_donor):
                best = Hit(donor, length, snapshot, replaces_donor=replaces)
    return replace(best, matched=path[0][1]) if path else best


def worth_waiting_for(path: Path, hit: Hit, layout: CacheLayout) -> tuple[Sequence, int] | None:
    """Return a running sequence that is about to cache much more of the prompt, and how far it must get.

    If that takes a snapshot where the two part, the running one is told to take it.
    """
    for node, matched in path:
        if matched < hit.length + _WORTH_A_STEP:
            break
        for other in (other for other in _newest(node) if not other.finished and other.cached <= matched):
            if layout.is_trimmable(other.max_length):
                return other, matched
            first = max(matched - _WORTH_A_STEP, hit.length, other.cached - 1)
            if near := [position for position in other.snapshot_at if first < position <= matched]:
                return other, max(near) + 1
            if other.planned <= matched:
                other.snapshot_at |= {matched}
                return other, matched + 1
    return None


def snapshot_positions(sequence: Sequence, hit: Hit, layout: CacheLayout) -> frozenset[int]:
    """Return where later prompts are likely to branch off this one."""
    if layout.trimmable_length is None or (layout.is_trimmable(sequence.max_length) and not hit.is_for_disk):
        return frozenset()
    first, last = max(hit.length, hit.stored), sequence.prompt_length - 1  # a prompt's last token is always computed
    positions = {*(min(each, last) for each in sequence.breakpoints), *range(_INTERVAL, last, _INTERVAL)}
    for position in (min(hit.matched, last), last):  # where it has just branched off, and for a retry
        if position >= max([first, *(each for each in positions if each <= position)]) + _WORTH_A_STEP:
            positions.add(position)
    return frozenset([position for position in positions if position > first] + [first] * bool(hit.stored))


def _newest(node: Node) -> Iterator[Sequence]:
    return islice(reversed(node.holders), _CANDIDATES)
