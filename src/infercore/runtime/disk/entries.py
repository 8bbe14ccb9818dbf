"""The entries of the disk cache, and which of them a prompt can use. It does no I/O."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, TypeAlias, cast

import numpy as np

Kind: TypeAlias = Literal["block", "state", "turn"]

_NAME = re.compile(r"([0-9a-f]{32})-([1-9][0-9]{0,9})\.(block|state|turn)")


class Entry(NamedTuple):
    """One file. `key` is a digest of the model and of all the tokens before `end`.

    A `block` has the KV cache of the last whole block. A `state` has that of the positions after it, and a snapshot.
    A `turn` is a state that only its own conversation comes back to, so the next turn's replaces it.
    """

    end: int
    kind: Kind
    key: str

    @property
    def name(self) -> str:
        return f"{self.key}-{self.end}.{self.kind}"

    @classmethod
    def named(cls, name: str) -> "Entry | None":
        match = _NAME.fullmatch(name)
        return cls(int(match[2]), cast(Kind, match[3]), match[1]) if match else None


class Chain:
    """The entries that a prompt's prefixes would have. Prompts that begin alike have the same first blocks."""

    def __init__(self, identity: str, tokens: Sequence[int], block_size: int) -> None:
        self._tokens, self._size = np.array(tokens, "<u4"), block_size
        self._keys = [_digest(identity.encode())]
        for end in range(block_size, len(tokens) + 1, block_size):
            self._keys.append(self._key_after(end // block_size - 1, end))
        self.blocks = [Entry(count * block_size, "block", key) for count, key in enumerate(self._keys) if count]

    def state_at(self, position: int, kind: Kind) -> Entry:
        return Entry(position, kind, self._key_after(position // self._size, position))

    def states_among(self, entries: Collection[Entry], limit: int) -> list[Entry]:
        """Return those that are snapshots of this prompt, up to position `limit`, in order."""
        states = (each for each in entries if each.kind != "block" and each.end <= min(limit, len(self._tokens)))
        return sorted(each for each in states if each == self.state_at(each.end, each.kind))

    def matched(self, entries: Collection[Entry], limit: int) -> int:
        """Return how many leading tokens, up to `limit`, have their blocks among the entries."""
        count = next((index for index, each in enumerate(self.blocks) if each not in entries), len(self.blocks))
        return min(count, limit // self._size) * self._size

    def longest(self, entries: Collection[Entry], limit: int, *, needs_state: bool) -> list[Entry]:
        """Return the entries that restore the most tokens, up to `limit`, in order."""
        matched = self.matched(entries, limit)
        if not needs_state:
            return self.blocks[: matched // self._size]
        states = self.states_among(entries, min(limit, matched + self._size - 1))
        return [*self.blocks[: states[-1].end // self._size], states[-1]] if states else []

    def _key_after(self, blocks: int, end: int) -> str:
        return _digest(self._keys[blocks].encode() + self._tokens[blocks * self._size : end].tobytes())


def _digest(data: bytes) -> str:
    """It is cryptographic, since clients choose the tokens."""
    return hashlib.sha256(data).hexdigest()[:32]
