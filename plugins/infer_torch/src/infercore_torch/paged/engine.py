"""The tuned engine. While the host reads one decoding step's tokens, the GPU is already running the next."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infercore import Batch, Capabilities, EngineConfig, EngineError, RowOutput, SamplerSettings, Shard
from infercore.contract import Array, CachePart, LayerCosts
from infercore.sampling import NumpySampler
from infercore_torch.arena import Arena
from infercore_torch.devices import capture_lock, is_out_of_memory, synchronize
from infercore_torch.engine import DRAFT_ROWS, TorchEngine
from infercore_torch.kernels import LONGEST_STEP, PAGE_SIZE, Kernels
from infercore_torch.mixers import Mixers
from infercore_torch.paged.answers import SCORED_AT_ONCE, Answers
from infercore_torch.paged.cache import Ahead, CacheSizes, PagedCache
from infercore_torch.paged.graphs import Recorder, batch_sizes
from infercore_torch.paged.loader import PagedLoader
from infercore_torch.paged.pages import SCRATCH, pages_for
from infercore_torch.paged.passes import Passes
from infercore_torch.paged.sampling import GRAPH_WORDS, DeviceSampler
from infercore_torch.precision import Precision
from infercore_torch.weights import Loader

_PREFILL_CHUNK = 2048
_POSITION_COST = 0.005
_MOE_DRAFT_COST = 0.2  # each of a few positions reads experts of its own


@dataclass(frozen=True)
class _RunAhead:
    """A decoding pass that was launched before it was asked for.

    Attributes:
        indexes: Of each sequence whose row is neither committed nor retracted.
        tokens: The rows' inputs, once the host has read them. That of a row that failed is -1.
    """

    rows: list[Ahead]
    logits: Tensor
    indexes: dict[str, int]
    tokens: list[int]

    def find(self, batch: Batch, wanted: Array) -> list[int] | None:
        """Return the index of each of the batch's rows in this pass, if it has them all."""
        if not len(batch.rows) == len(batch.tokens) == len(wanted) <= len(self.tokens):
            return None
        order = []
        for row, token in zip(batch.rows, batch.tokens.tolist(), strict=True):
            index = self.indexes.get(row.sequence_id)
            if index is None or token != self.tokens[index] or row.start != self.rows[index].start:
                return None
            order.append(index)
        return order


class PagedEngine(TorchEngine):
    """An engine that has the whole model runs ahead: it expects a decoding step's rows again, one position on.

    Logits depend on the tokens alone, so the pass is right whatever steering the rows then bring, and is sampled when
    they come. A wrong one has only written past the end of each KV cache, and to a spare buffer of recurrent state.
    The scheduler need not know.
    """

    _cache: PagedCache
    _passes: Passes
    _sampler: DeviceSampler
    answers_drafts = has_step_tiles = True

    def __init__(
        self,
        config: EngineConfig,
        device: torch.device,
        precision: Precision,
        kernels: Kernels,
        recorder: Callable[[torch.device], Recorder] | None,
    ) -> None:
        if config.checkpoint and config.checkpoint.block_formats and config.quantize != "none":
            precision = precision.keeping_blocks(config.checkpoint)
        super().__init__(config, device, precision, kernels)
        self._recorder = recorder
        self._graph_sizes = batch_sizes(config.max_sequences) if recorder else []
        self._ahead: _RunAhead | None = None
        # A state is counted twice, for the buffer that running ahead writes to.
        self.footprint = replace(
            self.footprint,
            prefill_chunk=_PREFILL_CHUNK,
            state_size=8,
            block_size=PAGE_SIZE,
            shares_blocks=True,
            preallocates=True,
        )
        self._table_shape = config.max_sequences + self.footprint.spare_sequences + 1, pages_for(config.max_context)

    def loader(self, arena: Arena) -> Loader[Any]:
        return PagedLoader(self.checkpoint, self.precision, arena, self.kernels)

    def sampler(self) -> DeviceSampler:
        return DeviceSampler(self.kernels, self.device)

    @property
    def most_draws(self) -> int:
        return max(self.config.max_sequences, min(self.config.max_sequences, DRAFT_ROWS) * LONGEST_STEP)

    def workspace_bytes(self) -> int:
        draws, vocabulary = self.most_draws, self.spec.vocab_size
        # A float32 copy of the logits, in graphs and outside them, and three for log-probabilities.
        sampling = 4 * (GRAPH_WORDS + (2 * draws + 3 * min(draws, SCORED_AT_ONCE)) * vocabulary)
        graphs = sum(self._graph_sizes) * vocabulary * self.precision.dtype.itemsize
        tables = len({self.config.kept_window(each) is None for each in self.attention_specs})
        return sampling + graphs + 4 * tables * self._table_shape[0] * self._table_shape[1]

    def layer_costs(self, costs: LayerCosts) -> LayerCosts:
        """Two pages are for padding and for rounding up, and two buffers of state belong to no sequence."""
        unowned = 2 * PAGE_SIZE * costs.token_bytes or costs.state_bytes
        return replace(costs, reserved_bytes=costs.reserved_bytes + unowned)

    def start(self, shard: Shard, capabilities: Capabilities, mixers: Mixers) -> Capabilities:
        layout, running = capabilities.cache, self.config.max_sequences
        positions, states = [pool.capacity for pool in layout.pools] or (0, 0)
        sizes = CacheSizes(
            table_shape=self._table_shape,
            # A running sequence may end inside a page, with a run-ahead one position further.
            pages=1 + pages_for(capabilities.kv_tokens or 0) + running,
            window_pages=1 + pages_for(positions + capabilities.prefill_chunk),
            buffers=SCRATCH + 1 + 2 * states,
        )
        self._cache = PagedCache(mixers, sizes, self.cache_dtype, self.device)
        self._passes = Passes(
            self.decoder, self._cache, self.kernels, self._graph_sizes, has_step_tiles=self.has_step_tiles
        )
        self._sampler = self.sampler()
        if mixers.recurrent and states > running:  # only a running sequence needs its second buffer
            pools = layout.pools[0], replace(layout.pools[1], capacity=2 * states - running)
            capabilities = replace(capabilities, cache=replace(layout, pools=pools))
        try:
            if self._recorder is not None:
                results = self._passes.capture(self._recorder(self.device).record)
                if shard.is_last_layer():
                    self._sampler.capture(results, self._recorder(self.device).record)
            if self.device.type == "cuda":
                self._warm_up(shard)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise EngineError(
                f"The tuned CUDA path failed to start ({type(error).__name__}: {error}). "
                "Try --engine-option graphs=off, and then kernels=torch."
            ) from error
        return replace(
            capabilities,
            draft_cost=_MOE_DRAFT_COST if "experts" in self.spec.features else _POSITION_COST,
            context_cost=self._token_bytes(shard) / (capabilities.weight_bytes or 1),  # each draft reads the cache
            prompt_cost=_POSITION_COST,
            runs_ahead=shard.is_first_layer() and shard.is_last_layer() and self.config.group is None,
        )

    def compute(self, batch: Batch, wanted: Array) -> Tensor:
        self._discard_ahead()
        result = self._passes.run(batch.rows, batch.tokens, batch.hidden, wanted)
        self._cache.commit(batch.rows)
        return result

    def answer(self, batch: Batch, wanted: Array) -> tuple[RowOutput, ...]:
        self.check_inputs(batch)
        return self.guarded(self._answer, batch, wanted)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self._cache.share(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self._forget(source)
        self._cache.move(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        self._forget(sequence_id)
        self._cache.drop(sequence_id)

    def save_snapshot(self, sequence_id: str, name: str, length: int) -> None:
        self._cache.save(sequence_id, name, length)

    def load_snapshot(self, name: str, sequence_id: str, length: int) -> None:
        self._forget(sequence_id)
        self._cache.load(name, sequence_id, length)

    def drop_snapshot(self, name: str) -> None:
        self._cache.free(name)

    def cache_views(self, name: str, part: CachePart) -> list[Tensor]:
        return self._cache.views(name, part)

    def renew_cache(self, sequence_id: str, part: CachePart, length: int) -> None:
        self._discard_ahead()  # it may hold room that the scheduler has since given to this sequence
        self._cache.renew(sequence_id, part)

    def unload(self) -> None:
        with suppress(RuntimeError):
            synchronize(self.device)  # a run-ahead may still be in a graph
        self._ahead = None
        with capture_lock(self.device):
            for name in ("_sampler", "_passes", "_cache"):
                vars(self).pop(name, None)
        super().unload()

    def _token_bytes(self, shard: Shard) -> int:
        costs = self.footprint.costs(self.spec, self.config)
        return sum(layer.token_bytes for layer in map(costs.layer, shard.layers) if not layer.window)

    def _answer(self, batch: Batch, wanted: Array) -> tuple[RowOutput, ...]:
        logits, places = self._take_ahead(batch, wanted) or (self.run_pass(batch, wanted), range(len(wanted)))
        answers = Answers(batch, logits, places, self._sampler)
        self._ahead = self._run_ahead(batch, answers.tokens)
        outputs = answers.read()
        if self._ahead is not None:
            self._ahead.tokens.extend([output.tokens[0] if output.tokens else -1 for output in outputs])
        return tuple(outputs)

    def _take_ahead(self, batch: Batch, wanted: Array) -> tuple[Tensor, Sequence[int]] | None:
        """Return logits and each row's index in them, if the batch's pass has been launched."""
        ahead = self._ahead
        if ahead is None or (order := ahead.find(batch, wanted)) is None:
            return None
        self._cache.commit(batch.rows)
        for row in batch.rows:
            del ahead.indexes[row.sequence_id]
        self._discard_ahead()
        return ahead.logits, order

    def _run_ahead(self, batch: Batch, tokens: Tensor) -> _RunAhead | None:
        if not (len(tokens) == len(batch.tokens) == len(batch.rows) and batch.shard.is_first_layer()):
            return None
        if self.config.group is not None:  # only its leader has the tokens
            return None
        rows = [Ahead(row.sequence_id, row.start + 1) for row in batch.rows]
        if max([row.start for row in rows]) >= self.config.max_context:
            return None
        try:
            logits = self.guarded(self._passes.run, rows, tokens, None, np.arange(len(rows)))
        except EngineError:  # there is no room to run ahead, and the step that was asked for does not need it
            for row in rows:
                self._cache.retract(row)
            return None
        return _RunAhead(rows, logits, {row.sequence_id: index for index, row in enumerate(rows)}, [])

    def _discard_ahead(self) -> None:
        for sequence_id in list(self._ahead.indexes) if self._ahead else ():
            self._forget(sequence_id)
        self._ahead = None

    def _forget(self, sequence_id: str) -> None:
        if self._ahead is not None and sequence_id in self._ahead.indexes:
            self._cache.retract(self._ahead.rows[self._ahead.indexes.pop(sequence_id)])

    def _warm_up(self, shard: Shard) -> None:
        for length in (_PREFILL_CHUNK, 1024, 512, 256, 128, 64, 32):  # each may take other tiles
            self._passes.warm_up([length - 1, 1])
        for count in () if self._graph_sizes else batch_sizes(self.config.max_sequences):  # as a capture would
            self._passes.warm_up([1] * count)
        if shard.is_last_layer():
            logits = torch.zeros(1, self.spec.vocab_size, dtype=self.precision.dtype, device=self.device)
            self._sampler.draw(logits, [(0, NumpySampler(SamplerSettings(temperature=1, top_p=0.5)))])
        synchronize(self.device)
