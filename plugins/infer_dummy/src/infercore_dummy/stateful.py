"""The `dummy-stateful` model: each token is a hash of every earlier token, taken through every layer.

A skipped layer, a stale cache or one sequence's state in another's therefore changes the output.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from infercore import Batch, Capabilities, ConfigError, EngineConfig, EngineError, ModelInfo, Row, Shard, TunedEngine
from infercore.contract import Array, CacheLayout, CachePart, Costs, Group

_Number = TypeVar("_Number", int, float)

END = 256  # the ids below it are bytes
MODEL = ModelInfo(n_layers=8, context_length=32_768, vocab_size=END + 1, eos_token_ids=frozenset({END}))
MODELS = {
    "dummy-stateful": MODEL,
    "dummy-deep": replace(MODEL, n_layers=32),
    "dummy-wide": replace(MODEL, max_group_size=8),
}
OPTIONS = ("delay", "kv_tokens", "load_delay", "prefill_chunk", "reply", "shared_blocks", "spare_sequences")

MODULUS = 2**31 - 1
_LETTERS = np.frombuffer(b" abcdefghijklmnopqrstuvwxyz", np.uint8).astype(np.int64)
_UNLIKELY = -100.0
_LAYER_BYTES, _LAYER_SECONDS = 2**20, 1e-5  # what a layer claims to take, so that a cluster can be planned


class StatefulEngine(TunedEngine):
    """A hidden state is one int64. Unscripted, the model writes lower-case letters and spaces, and never ends.

    Attributes:
        caches: For each sequence, the state of each of this shard's layers at each position.
    """

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self.caches: dict[str, list[list[int]]] = {}
        self._delay = self._option("delay", float, 0) or 0.0
        self._load_delay = self._option("load_delay", float, 0) or 0.0
        self._kv_tokens = self._option("kv_tokens", int, 2)
        self._prefill_chunk = self._option("prefill_chunk", int, 1) or 256
        block, spare = self._option("shared_blocks", int, 1), self._option("spare_sequences", int, 0)
        self._layout = CacheLayout(
            block_size=block or 1, shares_blocks=bool(block), spare_sequences=256 if spare is None else spare
        )
        reply = config.options.get("reply")
        self._script = None if reply is None else [*reply.encode(), END]

    async def encode(self, shard: Shard, prompt: str) -> Array:
        return np.array(list(prompt.encode()), dtype=np.int64)

    async def decode(self, shard: Shard, tokens: Array) -> str:
        return bytes(token for token in np.ravel(tokens).tolist() if token != END).decode(errors="replace")

    def costs(self) -> Costs:
        return Costs(layer_bytes=_LAYER_BYTES, bandwidth=_LAYER_BYTES / (self._delay or _LAYER_SECONDS))

    def prepare(self, shard: Shard) -> Capabilities:
        time.sleep(self._load_delay)
        return Capabilities(
            kv_tokens=self._kv_tokens,
            prefill_chunk=self._prefill_chunk,
            fork=True,
            rewind=True,
            draft_cost=0.1,
            cache=self._layout,
            cache_format="int64",
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        group = self.config.group
        if self._delay:
            part = group.shares[group.rank] / sum(group.shares) if group else 1
            time.sleep(self._delay * batch.shard.get_layer_count() * part)
        inputs = (batch.tokens if batch.hidden is None else batch.hidden[:, 0]).tolist()
        states = [state for row, span in batch.spans() for state in self._run(row, batch.shard, inputs[span])]
        self._check_capacity()
        hidden = np.array(states, dtype=np.int64)[:, None]
        if group:
            for _ in batch.shard.layers:
                hidden = self._exchanged(group, hidden)
        if not batch.shard.is_last_layer():
            return hidden
        logits = np.full((len(states), MODEL.vocab_size), _UNLIKELY, np.float32)
        if self._script is None:
            logits[:, _LETTERS] = (hidden * _LETTERS**3 % MODULUS) * (4 / MODULUS)
        else:
            for row, span in batch.spans():
                if row.sampler is not None:
                    generated = row.sampler.position - row.sampler.settings.prompt_length
                    for step, place in enumerate(range(span.stop - 1 - row.drafts, span.stop), generated):
                        logits[place, self._script[step % len(self._script)]] = 0
        chosen: Array = logits[wanted]
        return chosen

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self.caches[target] = self.caches[source][:length]
        self._check_capacity()

    def move_cache(self, source: str, target: str, length: int) -> None:
        self.caches[target] = self.caches.pop(source)[:length]

    def drop_cache(self, sequence_id: str) -> None:
        self.caches.pop(sequence_id, None)

    def read_cache(self, name: str, part: CachePart) -> Array:
        return np.array(self.caches[name][part.start : part.end], np.int64).ravel().view(np.uint8)

    def write_cache(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        positions = data.view(np.int64).reshape(part.end - part.start, -1).tolist()
        self.caches.setdefault(sequence_id, [])[part.start :] = positions
        self._check_capacity()

    def _exchanged(self, group: Group, hidden: Array) -> Array:
        """Each member works out every state but gives only some of its bits, so a wrong member shows in the result."""
        parts = np.zeros((group.size, *hidden.shape), np.int64)
        parts[group.rank] = hidden & sum(1 << bit for bit in range(group.rank, MODULUS.bit_length(), group.size))
        group.collective.all_gather([part.data.cast("B") for part in parts])
        total: Array = parts.sum(0)
        return total

    def _run(self, row: Row, shard: Shard, inputs: list[int]) -> list[int]:
        cache = self.caches.setdefault(row.sequence_id, [])
        del cache[row.start :]
        for value in inputs:
            before = self._earlier(row, cache, shard.get_layer_count())
            states = []
            state = value
            for layer, earlier in zip(shard.layers, before, strict=True):
                state = pow(state + 48_271 * earlier + 7919 * (layer + 1), 5, MODULUS)
                states.append(state)
            cache.append(states)
        return [states[-1] for states in cache[row.start :]]

    def _earlier(self, row: Row, cache: list[list[int]], layers: int) -> list[int]:
        """What each layer knows of the positions before the one that is being added to `cache`."""
        return cache[-1] if cache else [0] * layers

    def _check_capacity(self) -> None:
        held = sum(map(len, self.caches.values()))
        if self._layout.shares_blocks:  # a fork's positions are its source's own objects
            held = len({id(position) for cache in self.caches.values() for position in cache})
        if len(self.caches) > self.config.max_sequences + self._layout.spare_sequences or held > (
            self._kv_tokens or held
        ):
            raise EngineError(f"The cache overflowed, with {held} positions in {len(self.caches)} sequences.")

    def _option(self, name: str, parse: Callable[[str], _Number], least: int) -> _Number | None:
        if (text := self.config.options.get(name)) is None:
            return None
        try:
            if least <= (value := parse(text)) < 2**31:
                return value
        except ValueError:
            pass
        raise ConfigError(f"The engine option {name} must be a number of at least {least}, not {text!r}.")
