"""The engine: loads a shard, runs batches, and queues the likely next step before this one's tokens are read."""

from dataclasses import dataclass, replace

import mlx.core as mx
import numpy as np

from infercore import Batch, Capabilities, EngineConfig, EngineError, Row, RowOutput, Shard, TunedEngine
from infercore.contract import Array, Costs
from infercore_mlx import devices, sampling
from infercore_mlx.cache import GROWTH
from infercore_mlx.decoder import Decoder
from infercore_mlx.weights import Precision, Weights

_PREFILL_CHUNK = 512


@dataclass(frozen=True)
class _Queued:
    """A step of the last shard that the device may still be working on. `drawn` has a token for each sampler."""

    rows: tuple[Row, ...]
    inputs: mx.array
    logits: mx.array
    drawn: mx.array


class MlxEngine(TunedEngine):
    _decoder: Decoder

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._device_name, self._device = devices.resolve(config.device)
        stored = "float32" if self._device_name == "cpu" else self.checkpoint.dtype
        self._precision = Precision(config.dtype or stored, {"int8": 8, "int4": 4}.get(config.quantize or "none"))
        self._bits = min(filter(None, (self._precision.bits, self.checkpoint.packed_bits)), default=None)
        self._ahead: _Queued | None = None

    def costs(self) -> Costs:
        with mx.stream(self._device):
            bandwidth = devices.read_bandwidth(self.config.free_memory)
        mx.clear_cache()
        return replace(self._sizes(), bandwidth=bandwidth)

    def prepare(self, shard: Shard) -> Capabilities:
        costs, layers, is_last = self._sizes(), shard.get_layer_count(), shard.is_last_layer()
        fixed = costs.memory(layers, first=shard.is_first_layer(), last=is_last)
        kv_tokens = self.config.kv_capacity(fixed, layers * costs.cache_bytes)  # Metal shares the host's memory
        with mx.stream(self._device):
            weights = Weights(self.checkpoint, shard, self._precision)
            self._decoder = Decoder(self.checkpoint.spec, weights, self._precision.floats)
        mx.clear_cache()
        return Capabilities(
            kv_tokens=kv_tokens,
            prefill_chunk=_PREFILL_CHUNK,
            fork=True,
            rewind=True,
            reads_checkpoint=True,
            device=self._device_name,
            precision=f"int{self._bits} with {self._precision.dtype}" if self._bits else self._precision.dtype,
            weight_bytes=layers * (self._layer_bytes - costs.idle_bytes) + is_last * costs.head_bytes,
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        self._ahead = None
        with mx.stream(self._device):
            result = self._decoder.run(batch.rows, self._inputs(batch), mx.array(wanted.astype(np.int32)))
            self._queue(batch.rows, result)
            return devices.to_host(result)

    def answer(self, batch: Batch, wanted: Array) -> tuple[RowOutput, ...]:
        with mx.stream(self._device):
            step, self._ahead = self._ahead, None
            if step is None or step.rows != batch.rows or step.inputs.tolist() != batch.tokens.tolist():
                step = self._launch(batch.rows, self._inputs(batch), mx.array(wanted.astype(np.int32)))
            # A wrong guess only writes one position past each sequence's end, which the right step writes again.
            if following := self.next_rows(batch):
                self._ahead = self._launch(following, step.drawn, None)
            return self._read(step)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self._ahead = None
        with mx.stream(self._device):
            self._decoder.cache.copy(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self._ahead = None
        with mx.stream(self._device):
            self._decoder.cache.move(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        if self._ahead is not None and any(row.sequence_id == sequence_id for row in self._ahead.rows):
            self._ahead = None
        self._decoder.cache.drop(sequence_id)
        mx.clear_cache()  # MLX would keep buffers of every size that a cache has ever had

    def unload(self) -> None:
        self._ahead = None
        vars(self).pop("_decoder", None)
        mx.synchronize(mx.default_stream(self._device))
        mx.clear_cache()

    def _inputs(self, batch: Batch) -> mx.array:
        self.check_inputs(batch)  # MLX does not check an index, so a wrong id would read any memory
        if batch.hidden is not None:
            return devices.from_host(batch.hidden, mx.float32)
        return mx.array(batch.tokens.astype(np.int32))

    def _launch(self, rows: tuple[Row, ...], inputs: mx.array, wanted: mx.array | None) -> _Queued:
        logits = self._decoder.run(rows, inputs if wanted is not None else mx.maximum(inputs, 0), wanted)
        ends = np.cumsum([row.logit_count for row in rows]).tolist()
        asked = {end - 1: row.sampler for row, end in zip(rows, ends, strict=True) if row.sampler is not None}
        drawn = sampling.sample(logits[mx.array(list(asked))], list(asked.values())) if asked else mx.zeros(0, mx.int32)
        self._queue(rows, logits, drawn)
        return _Queued(rows, inputs, logits, drawn)

    def _queue(self, rows: tuple[Row, ...], *results: mx.array) -> None:
        mx.async_eval(*results, *(self._decoder.cache.arrays[row.sequence_id] for row in rows))

    def _read(self, step: _Queued) -> tuple[RowOutput, ...]:
        tokens = np.array(step.drawn).tolist()
        if sampling.BROKEN in tokens:
            raise EngineError("The model gave a logit that is not finite. Its weights may be damaged.")
        # On the host, since anything asked of the device now would wait behind the step that is queued.
        is_scored = any(row.targets or row.logprobs is not None for row in step.rows)
        logits = np.array(step.logits) if is_scored else np.empty((0, 0))
        outputs = []
        for row in step.rows:
            own, logits = logits[: row.logit_count], logits[row.logit_count :]
            outputs.append(RowOutput.from_logits(row, own, None if row.sampler is None else tokens.pop(0)))
        return tuple(outputs)

    @property
    def _layer_bytes(self) -> int:
        return self._precision.bytes_of(self.checkpoint.spec.layer_parameters, self._bits)

    def _sizes(self) -> Costs:
        spec, config, precision = self.checkpoint.spec, self.config, self._precision
        table_bits = precision.table_bits or (8 if self.checkpoint.packed_bits else None)
        table = precision.bytes_of(spec.vocab_size * spec.hidden_size, table_bits)
        cache = 2 * spec.attention.kv_size * precision.floats.size
        tokens = min(_PREFILL_CHUNK + config.max_sequences, config.max_context * config.max_sequences)
        width = 2 * (spec.activation_width + spec.hidden_size)
        return Costs(
            layer_bytes=self._layer_bytes + GROWTH * cache * config.max_sequences,  # with each cache's unused end
            idle_bytes=precision.bytes_of(spec.idle_parameters, self._bits),
            head_bytes=table,
            first_bytes=table,
            last_bytes=4 * tokens * spec.vocab_size,
            tied_bytes=table * (spec.names.head == spec.names.embedding),
            stage_bytes=4 * tokens * width,  # one step's activations
            cache_bytes=cache,
            device=self._device_name,
        )
