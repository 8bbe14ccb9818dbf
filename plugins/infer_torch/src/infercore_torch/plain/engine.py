"""The plain engine, with a cache of its own for each sequence. The host samples."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from infercore import Batch, Capabilities, EngineConfig, Shard
from infercore.contract import Array, CachePart, LayerCosts
from infercore_torch.arena import Arena
from infercore_torch.delta_rule import DeltaRule
from infercore_torch.engine import TorchEngine
from infercore_torch.kernels import reference
from infercore_torch.mixers import AttentionGroup, Mixers
from infercore_torch.plain.attention import attend_both_ways
from infercore_torch.plain.contiguous import GROWTH, Attend, ContiguousCache
from infercore_torch.plain.loader import PlainLoader
from infercore_torch.plain.states import Recur, StateCache
from infercore_torch.precision import Precision
from infercore_torch.weights import HeadNorms

# Not cuDNN, which makes a new plan for each length, and so for each token.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_DRAFT_COST, _PROMPT_COST = 0.25, 1 / 32
_ROW_BOUND_DRAFT_COST = 0.7  # a CPU unpacks each weight again for each position, and each position has its own experts


@dataclass(frozen=True)
class _Caches:
    attention: Mapping[int, Attend]
    recurrence: Recur

    def attend(self, layer: int, qkv: Tensor, norms: HeadNorms | None, sinks: Tensor | None) -> Tensor:
        reference.norm_heads(qkv, norms)
        return self.attention[layer](layer, qkv, sinks)

    def recur(self, layer: int, qkv: Tensor, rates: Tensor, rule: DeltaRule) -> Tensor:
        return self.recurrence(layer, qkv, rates, rule)


class PlainEngine(TorchEngine):
    _kv: list[ContiguousCache]
    _groups: dict[AttentionGroup, ContiguousCache]
    _states: StateCache

    def __init__(self, config: EngineConfig, device: torch.device, precision: Precision) -> None:
        if config.checkpoint and config.quantize is None:  # models are published in it that would not fit as floats
            precision = precision.keeping(config.checkpoint, ("MXFP4",))
        super().__init__(config, device, precision, reference)
        # The attention's mask and scores grow with the chunk.
        self.footprint = replace(self.footprint, prefill_chunk=256, block_size=GROWTH)
        if device.type == "cpu":
            # Its attention is several times faster in float32, and room that was never written takes no memory.
            self.cache_dtype = torch.float32
            self.footprint = replace(self.footprint, kv_size=4, block_size=1)

    def loader(self, arena: Arena) -> PlainLoader:
        return PlainLoader(self.checkpoint, self.precision, arena)

    def workspace_bytes(self) -> int:
        heads = max((each.heads for each in self.attention_specs), default=0)
        scores = 2 * 4 * heads * self.footprint.chunk(self.config) * self.config.max_context  # if they are not fused
        return 0 if self.device.type == "cpu" else scores

    def layer_costs(self, costs: LayerCosts) -> LayerCosts:
        return replace(costs, state_bytes=GROWTH * costs.token_bytes) if costs.window else costs

    def start(self, shard: Shard, capabilities: Capabilities, mixers: Mixers) -> Capabilities:
        cached = () if self.spec.is_encoder else mixers.attention
        self._kv = [ContiguousCache(group, self.cache_dtype, self.device) for group in cached]
        self._groups = {group: cache for cache in self._kv for group in (cache.group, *mixers.readers_of(cache.group))}
        self._states = StateCache(mixers.recurrent, self.device)
        is_bound_by_rows = "experts" in self.spec.features or (self.precision.bits and self.device.type == "cpu")
        draft_cost = _ROW_BOUND_DRAFT_COST if is_bound_by_rows else _DRAFT_COST
        return replace(capabilities, draft_cost=draft_cost, prompt_cost=_PROMPT_COST)

    def compute(self, batch: Batch, wanted: Array) -> Tensor:
        indexes = np.concatenate([np.arange(row.start, row.start + row.length) for row in batch.rows])
        positions = torch.tensor(indexes, device=self.device)
        if batch.hidden is None:
            residual = self.decoder.embed(torch.tensor(batch.tokens.tolist(), device=self.device), positions)
            if (types := self.decoder.ends.token_types) is not None:
                residual += types[torch.from_numpy(batch.token_types()).to(self.device)]
        else:
            residual = torch.from_numpy(np.array(batch.hidden, np.float32, order="C")).to(self.device)
        chosen = None if len(wanted) == len(residual) else torch.tensor(wanted, device=self.device)
        tables = self.decoder.inputs
        inputs = None if tables is None else torch.from_numpy(tables.of(batch.tokens)).to(self.device)
        with sdpa_kernel(_BACKENDS) if self.device.type == "cuda" else nullcontext():
            result = self.decoder.run(residual, self._caches(batch, positions), chosen, inputs)
        for cache in self._kv:
            cache.trim(batch.rows)
        return result

    def copy_cache(self, source: str, target: str, length: int) -> None:
        for cache in self._every_cache:
            self.guarded(cache.copy, source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        for cache in self._every_cache:
            self.guarded(cache.move, source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        for cache in self._every_cache:
            self.guarded(cache.drop, sequence_id)

    def save_snapshot(self, sequence_id: str, name: str, length: int) -> None:
        self._copy_state(sequence_id, name, length)

    def load_snapshot(self, name: str, sequence_id: str, length: int) -> None:
        self._copy_state(name, sequence_id, length)

    def drop_snapshot(self, name: str) -> None:
        self.drop_cache(name)

    def cache_views(self, name: str, part: CachePart) -> list[Tensor]:
        views = [view for cache in self._kv_of(part) for view in cache.views(name, part.start, part.end)]
        return views + self._states.views(name) if part.is_state else views

    def renew_cache(self, sequence_id: str, part: CachePart, length: int) -> None:
        for cache in self._kv_of(part):
            cache.renew(sequence_id, part.start, length)
        if not part.start:  # a fork has brought a state of its own
            self._states.renew(sequence_id)

    def unload(self) -> None:
        for name in ("_kv", "_groups", "_states"):
            self.guarded(vars(self).pop, name, None)
        super().unload()

    @property
    def _every_cache(self) -> list[ContiguousCache | StateCache]:
        return [*self._kv, self._states]

    def _kv_of(self, part: CachePart) -> list[ContiguousCache]:
        return [cache for cache in self._kv if bool(cache.group.kept) == part.is_state]

    def _copy_state(self, source: str, target: str, length: int) -> None:
        for cache in self._every_cache:
            if isinstance(cache, StateCache) or cache.group.kept:
                self.guarded(cache.copy, source, target, length)

    def _caches(self, batch: Batch, positions: Tensor) -> _Caches:
        attention: dict[int, Attend] = {}
        if self.spec.is_encoder:
            attend = partial(attend_both_ways, self.spec.attention, [row.length for row in batch.rows])
            attention = dict.fromkeys(batch.shard.layers, lambda _, qkv, __: attend(qkv))
        for group, cache in self._groups.items():
            attention |= dict.fromkeys(group.layers, cache.attention(group, batch.rows, positions))
        return _Caches(attention, self._states.recurrence(batch.rows))
