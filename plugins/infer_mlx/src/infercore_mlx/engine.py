"""The engine: loads a shard, runs batches, and queues the likely next step before this one's tokens are read."""

import logging
from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from infercore import Batch, Capabilities, EngineConfig, Row, RowOutput, Shard, TunedEngine
from infercore.contract import Array, Costs, LayerCosts
from infercore.engine import Footprint
from infercore.models import GatedDeltaNetSpec, LayerSpec
from infercore_mlx import devices, sampling
from infercore_mlx.attention import scores_bytes
from infercore_mlx.blocks import WIDENED
from infercore_mlx.cache import BLOCK_SIZE, RecurrentState
from infercore_mlx.decoder import Decoder
from infercore_mlx.precision import choose_precision

logger = logging.getLogger("infercore.mlx")

_PREFILL_CHUNK = 512
_SPARE_SEQUENCES = 1024
_DRAFT_COSTS = {"metal": 0.25, "cpu": 0.7}  # Metal's is an estimate, which the README explains
_DRAFT_ROWS = 4
_PROMPT_COST = 1 / 64  # long rows take other kernels


@dataclass
class _Ahead:
    """One sequence's run-ahead: its next position has been queued, and is row `index` of `logits`.

    Nothing has been drawn from those. The next row brings its own sampler, so steering never stops a run-ahead.
    """

    start: int
    logits: mx.array
    index: int
    token: int | None = None  # the input, once the host has read it


class MlxEngine(TunedEngine):
    _decoder: Decoder

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._device_name, self._device = devices.resolve(config.device)
        self._precision = choose_precision(self.checkpoint, config, self._device_name)
        self._bits = min(filter(None, (self._precision.bits, self.checkpoint.packed_bits)), default=None)
        packed_bits = self.checkpoint.packed_bits
        self._footprint = Footprint(
            weight_size=self._precision.size_of(self._bits),
            table_size=self._precision.size_of(self._precision.table_bits or (8 if packed_bits else None)),
            block_sizes=self._precision.block_sizes,
            kv_size=self._precision.floats.size,
            prefill_chunk=_PREFILL_CHUNK,
            block_size=BLOCK_SIZE,
            spare_sequences=_SPARE_SEQUENCES,
            trims_windows=True,
        )
        self._ahead: dict[str, _Ahead] = {}

    def costs(self) -> Costs:
        with mx.stream(self._device):
            bandwidth = devices.read_bandwidth(self.config.free_memory)
        mx.clear_cache()
        return replace(self._sizes(), bandwidth=bandwidth)

    def prepare(self, shard: Shard) -> Capabilities:
        capabilities = self._footprint.capabilities(self._sizes(), shard, self.config)  # Metal shares the host's memory
        self._report_widening()
        with mx.stream(self._device):
            if self._device_name == "metal":
                devices.wire_memory()
            self._decoder = Decoder(self.checkpoint, shard, self._precision, self.config)
        mx.clear_cache()
        dtype = self._precision.dtype
        packed = " and ".join(filter(None, (self._precision.block_format, f"int{self._bits}" if self._bits else None)))
        chosen = max(layer.ffn.experts.chosen if layer.ffn.experts else 1 for layer in self.checkpoint.spec.layers)
        return replace(
            capabilities,
            precision=f"{packed} with {dtype}" if packed else dtype,
            draft_cost=min(_DRAFT_COSTS[self._device_name] * chosen, 1.0),  # each position reads its own experts
            prompt_cost=_PROMPT_COST,
            draft_rows=_DRAFT_ROWS,
            runs_ahead=shard.is_first_layer() and shard.is_last_layer(),
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        with mx.stream(self._device):
            self._undo_ahead()
            result = devices.to_host(self._run(batch, wanted))
        devices.trim_freed_buffers()
        return result

    def answer(self, batch: Batch, wanted: Array) -> tuple[RowOutput, ...]:
        with mx.stream(self._device):
            logits = self._take_ahead(batch)
            self._undo_ahead()
            logits = self._run(batch, wanted) if logits is None else logits
            ends = np.cumsum([row.logit_count for row in batch.rows]).tolist()
            asked = {end - 1: row.sampler for row, end in zip(batch.rows, ends, strict=True) if row.sampler is not None}
            drawn = sampling.sample(_rows(logits, list(asked)), list(asked.values())) if asked else None
            mx.async_eval(logits, [drawn.tokens] if drawn else [])
            if drawn and batch.shard.is_first_layer() and len(asked) == len(batch.rows):  # or a prompt goes on
                self._run_ahead(batch.rows, drawn.tokens)
            outputs = self._read(batch.rows, logits, drawn.read() if drawn else [])
        devices.trim_freed_buffers()
        return outputs

    def copy_cache(self, source: str, target: str, length: int) -> None:
        with mx.stream(self._device):
            self._decoder.caches.copy(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self._ahead.pop(source, None)
        with mx.stream(self._device):
            self._decoder.caches.move(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        self._ahead.pop(sequence_id, None)
        self._decoder.caches.drop(sequence_id)
        mx.clear_cache()  # MLX would keep buffers of every size that a cache has ever had

    def save_snapshot(self, sequence_id: str, name: str, length: int) -> None:
        with mx.stream(self._device):
            self._decoder.caches.save_snapshot(sequence_id, name, length)

    def load_snapshot(self, name: str, sequence_id: str, length: int) -> None:
        self._ahead.pop(sequence_id, None)
        with mx.stream(self._device):
            self._decoder.caches.load_snapshot(name, sequence_id, length)

    def drop_snapshot(self, name: str) -> None:
        self._decoder.caches.drop_snapshot(name)
        mx.clear_cache()

    def unload(self) -> None:
        self._ahead.clear()
        if hasattr(self, "_decoder"):
            self._decoder.close()
            del self._decoder
        mx.synchronize(mx.default_stream(self._device))
        mx.clear_cache()

    def _run(self, batch: Batch, wanted: Array) -> mx.array:
        self.check_inputs(batch)  # MLX does not check an index, so a wrong id would read any memory
        hidden = None if batch.hidden is None else devices.from_host(batch.hidden, mx.float32)
        tokens, places = (mx.array(each.astype(np.int32)) for each in (batch.tokens, wanted))
        return self._decoder.run(batch.rows, tokens, hidden, places)

    def _run_ahead(self, rows: tuple[Row, ...], drawn: mx.array) -> None:
        ends = {index: row.start + row.length for index, row in enumerate(rows)}
        following = {i: Row(rows[i].sequence_id, end, 1) for i, end in ends.items() if end < self.config.max_context}
        if following:
            tokens = mx.maximum(_rows(drawn, list(following)), 0)
            logits = self._decoder.run(list(following.values()), tokens, None, None)
            self._ahead = {row.sequence_id: _Ahead(row.start, logits, i) for i, row in enumerate(following.values())}

    def _take_ahead(self, batch: Batch) -> mx.array | None:
        """Return the batch's logits if all its rows have run ahead. One pass for the rest would cost as much as all."""
        for row, span in batch.spans():
            ahead = self._ahead.get(row.sequence_id)
            if ahead is None or (row.start, row.length, row.logit_count) != (ahead.start, 1, 1):
                return None
            if batch.tokens[span.start] != ahead.token:
                return None
        taken = [self._ahead.pop(row.sequence_id) for row in batch.rows]
        return _rows(taken[0].logits, [ahead.index for ahead in taken])

    def _undo_ahead(self) -> None:
        while self._ahead:
            sequence_id, ahead = self._ahead.popitem()
            self._decoder.caches.cut(sequence_id, ahead.start)

    def _read(self, rows: tuple[Row, ...], logits: mx.array, tokens: list[int | str]) -> tuple[RowOutput, ...]:
        # On the host, since anything asked of the device now would wait behind the step that is queued.
        is_scored = any(row.targets or row.logprobs is not None for row in rows)
        left, drawn, outputs = np.array(logits) if is_scored else np.empty((0, 0)), iter(tokens), []
        for row in rows:
            own, left = left[: row.logit_count], left[row.logit_count :]
            token = None if row.sampler is None else next(drawn)
            if isinstance(token, str):
                outputs.append(RowOutput(error=token))
                continue
            if ahead := self._ahead.get(row.sequence_id):
                ahead.token = token
            outputs.append(RowOutput.from_logits(row, own, token))
        return tuple(outputs)

    def _report_widening(self) -> None:
        sizes = self._precision.block_sizes
        for each in self.checkpoint.block_formats:
            if sizes and each.name in WIDENED:
                logger.warning(
                    "The weights in %s keep their values, but take %g bits each, where the file has %g.",
                    each.name,
                    8 * sizes[each.name],
                    8 * each.weight_size,
                )

    def _sizes(self) -> Costs:
        spec = self.checkpoint.spec
        costs = replace(self._footprint.costs(spec, self.config), device=self._device_name)
        scores = max(scores_bytes(layer, _PREFILL_CHUNK * self.config.max_context) for layer in spec.layers)
        costs = replace(costs, stage_bytes=costs.stage_bytes + scores)
        return costs.with_layers(map(_with_pending, costs.layers, spec.layers))


def _with_pending(costs: LayerCosts, layer: LayerSpec) -> LayerCosts:
    if not isinstance(layer.mixer, GatedDeltaNetSpec):
        return costs
    return replace(costs, state_bytes=costs.state_bytes + RecurrentState.pending_bytes(layer.mixer))


def _rows(array: mx.array, indexes: list[int]) -> mx.array:
    return array if indexes == list(range(len(array))) else array[mx.array(indexes)]
