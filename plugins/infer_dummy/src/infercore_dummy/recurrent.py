"""The `dummy-recurrent` model: `dummy-stateful`, with a running hash beside its cache that cannot be cut back."""

from dataclasses import replace

import numpy as np

from infercore import Capabilities, EngineConfig, EngineError, Row, Shard
from infercore.contract import Array, CachePart, MemoryPool
from infercore_dummy.stateful import MODEL, MODULUS, StatefulEngine

MODELS = {"dummy-recurrent": MODEL}
OPTIONS = ("states",)


class RecurrentEngine(StatefulEngine):
    """Like a hybrid model, it needs both the right cache and the right state to say the right thing.

    Attributes:
        states: For each sequence and each snapshot, the hash of each of this shard's layers.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self.states: dict[str, list[int]] = {}
        self._most_states = self._option("states", int, 1) or 1024

    def prepare(self, shard: Shard) -> Capabilities:
        able, pool = super().prepare(shard), MemoryPool(capacity=self._most_states, state_size=1)
        cache = replace(able.cache, trimmable_length=0, pools=(pool,))
        return replace(able, fork=self.config.snapshots, rewind=self.config.snapshots, cache=cache)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self.states[target] = self.states[source]
        super().copy_cache(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self.states[target] = self.states.pop(source)
        super().move_cache(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        self.states.pop(sequence_id, None)
        super().drop_cache(sequence_id)

    def save_snapshot(self, sequence_id: str, name: str, length: int) -> None:
        self.states[name] = self.states[sequence_id]

    def load_snapshot(self, name: str, sequence_id: str, length: int) -> None:
        self.states[sequence_id] = self.states[name]

    def drop_snapshot(self, name: str) -> None:
        self.states.pop(name, None)

    def read_cache(self, name: str, part: CachePart) -> Array:
        return np.array(self.states[name], np.int64).view(np.uint8) if part.is_state else super().read_cache(name, part)

    def write_cache(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        if part.is_state:
            self.states[sequence_id] = data.view(np.int64).tolist()
            self._check_capacity()
        else:
            super().write_cache(sequence_id, part, data, length)

    def _earlier(self, row: Row, cache: list[list[int]], layers: int) -> list[int]:
        last = super()._earlier(row, cache, layers)
        hashes = self.states[row.sequence_id] if cache else last
        self.states[row.sequence_id] = hashes = [(31 * a + b) % MODULUS for a, b in zip(hashes, last, strict=True)]
        return hashes

    def _check_capacity(self) -> None:
        super()._check_capacity()
        if len(self.states) > self._most_states:
            raise EngineError(f"The cache overflowed, with {len(self.states)} states.")
