"""The engine: converts a shard, loads it, and hands each batch to the kernels in one call."""

import logging
import os
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from infercore import Batch, Capabilities, EngineConfig, Shard, TunedEngine
from infercore.contract import Array, CachePart, Costs, LayerCosts
from infercore.engine import Embeddings, Footprint, LayerInputs, Store
from infercore.models import DecoderSpec
from infercore_native.block_loader import load_blocks
from infercore_native.cache import CacheKind
from infercore_native.compiler import BLOCK_FORMATS
from infercore_native.convert import Converter
from infercore_native.decoder import Decoder, Reader, head_size, workspace_widths
from infercore_native.exchange import Exchange, encoded_size
from infercore_native.layers import Settings, mixer_of
from infercore_native.layers.attention import VALUE_MULTIPLE
from infercore_native.layout import FORMAT_VERSION, Part
from infercore_native.libraries import choose_instructions, load_block_kernels, load_kernels
from infercore_native.probe import read_speed
from infercore_native.structures import FLOAT_BITS, PAGE

logger = logging.getLogger("infercore.native")

_PREFILL_CHUNK = 128  # as fast as a longer one, since its inputs stay in the cache, and it holds up other answers less
_FEWEST_TO_AN_EXPERT = 32  # positions, below which reading its weights takes much of the time
_BITS = {"none": FLOAT_BITS, "int8": 8, "int4": 4}
_EXCHANGE_BITS = {FLOAT_BITS: FLOAT_BITS, 8: 16, 4: 8}  # by those of the weights
_SPARE_SEQUENCES = 4096


class NativeEngine(TunedEngine):
    _decoder: Decoder
    _embeddings: Embeddings
    _layer_inputs: LayerInputs | None = None

    def __init__(self, config: EngineConfig) -> None:
        self._whole, config = config, config.sliced()
        super().__init__(config)
        self._instructions = choose_instructions(config.options.get("instructions", "best"), config.cache_dir)
        self._bits = _BITS[config.quantize or "int8"]
        is_halved = config.kv_cache and not config.is_encoder  # which keeps no cache to halve
        self._settings = Settings(config, kv_size=1 if is_halved else 4 if self._bits == FLOAT_BITS else 2)
        stored = self.checkpoint.block_formats if self._bits != FLOAT_BITS else ()
        self._packed = {each.name: each.weight_size for each in stored if each.name in BLOCK_FORMATS}
        self._footprint = Footprint(
            weight_size=self._bits / 8,
            table_size=max(self._bits, 8) / 8,
            block_sizes=self._packed,
            kv_size=self._settings.kv_size,
            value_multiple=VALUE_MULTIPLE,
            prefill_chunk=_prefill_chunk(self.checkpoint.spec),
            block_size=PAGE,
            shares_blocks=True,
            spare_sequences=_SPARE_SEQUENCES,
            trims_windows=True,
        )

    def costs(self) -> Costs:
        spec, config, chunk = self.checkpoint.spec, self.config, self._footprint.chunk(self.config)
        estimated = self._footprint.costs(spec, config)
        position = sum(workspace_widths(spec, self._settings).values())
        if inputs := sum(layer.input_size for layer in spec.layers):
            position += 4 * (spec.hidden_size + 2 * inputs)  # all the layers' are read, and the stage's copied
        if config.group:
            position += 4 * spec.hidden_size * config.group.size
        pages = config.is_encoder * (chunk // PAGE + config.max_sequences)  # of one step, which all its layers share
        return replace(
            estimated.with_layers(self._exact(index, layer) for index, layer in enumerate(estimated.layers)),
            head_bytes=self._parts[None].size,
            first_bytes=0,  # the embedding stays on disk
            tied_bytes=0,
            exchange_bytes=encoded_size(_EXCHANGE_BITS[self._bits], spec.hidden_size),
            last_bytes=4 * chunk * spec.output_size,
            stage_bytes=(chunk + config.max_sequences) * position
            + pages * mixer_of(spec.layers[0], self._settings).cache.size,
        )

    def probe_speed(self) -> float:
        kernels = load_kernels(self._instructions, self.config.cache_dir)
        block_kernels = load_block_kernels(self._instructions, self.config.cache_dir, [*self._packed][:1])
        size = sum(part.size for part in self._parts.values())
        return read_speed(kernels, block_kernels, self._bits, self.config, size)

    def prepare(self, shard: Shard) -> Capabilities:
        config, spec = self.config, self.checkpoint.spec
        store = Store.for_model(config, FORMAT_VERSION)
        if self._bits == 4:
            self._parts |= self._released_int4(shard, store)
        capabilities = self._footprint.capabilities(self.costs(), shard, config)
        parts = [self._parts[layer] for layer in (*shard.layers, *[None] * shard.is_last_layer())]
        kernels = load_kernels(self._instructions, config.cache_dir)
        block_kernels = load_block_kernels(self._instructions, config.cache_dir, self._packed)
        read = self._reader(Converter(self.checkpoint, kernels, block_kernels, config.threads), store, parts)
        if shard.is_first_layer() and not config.is_follower:
            self._embeddings = Embeddings(self.checkpoint, Store.for_model(self._whole, FORMAT_VERSION))
        if spec.names.layer_embedding:
            self._layer_inputs = LayerInputs(self.checkpoint, shard)
        group = config.group
        exchange = Exchange(kernels, group, _EXCHANGE_BITS[self._bits], spec.hidden_size) if group else None
        self._decoder = Decoder(kernels, block_kernels, spec, parts, read, self._settings, exchange)
        del self._parts  # it has every expert of every layer
        chosen = max(layer.ffn.experts.chosen if layer.ffn.experts else 1 for layer in spec.layers)
        return replace(
            capabilities,
            device=f"cpu with {self._instructions.label}",
            precision=self._precision,
            draft_cost=self._instructions.draft_cost * chosen,
            cache_format=f"{FORMAT_VERSION} {[part.file_name for part in parts]} {self._decoder.cache.format}",
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        self.check_inputs(batch)
        stream = self._embedded(batch) if batch.hidden is None else np.array(batch.hidden, np.float32, order="C")
        inputs = self._layer_inputs.of(batch.tokens) if self._layer_inputs else None
        return self._decoder.run(batch.rows, stream, wanted, inputs)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self._decoder.cache.copy(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self._decoder.cache.move(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        self._decoder.cache.drop(sequence_id)

    def save_snapshot(self, sequence_id: str, name: str, length: int) -> None:
        self._decoder.cache.share_state(sequence_id, name, length)

    def load_snapshot(self, name: str, sequence_id: str, length: int) -> None:
        self._decoder.cache.share_state(name, sequence_id, length)

    def drop_snapshot(self, name: str) -> None:
        self._decoder.cache.drop(name)

    def read_cache(self, name: str, part: CachePart) -> Array:
        return self._decoder.cache.read(name, part)

    def write_cache(self, sequence_id: str, part: CachePart, data: Array, length: int) -> None:
        self._decoder.cache.write(sequence_id, part, data)

    def unload(self) -> None:
        for name in ("_decoder", "_embeddings", "_layer_inputs"):
            if (held := vars(self).pop(name, None)) is not None:
                held.close()

    def _embedded(self, batch: Batch) -> Array:
        """In a group, only the leader has the table."""
        shape = len(batch.tokens), self.checkpoint.spec.hidden_size
        stream = np.empty(shape, np.float32) if self.config.is_follower else self._embeddings.of(batch)
        if self.config.group:
            self.config.group.collective.broadcast((stream := np.ascontiguousarray(stream)).data.cast("B"))
        return stream

    @cached_property
    def _parts(self) -> dict[int | None, Part]:
        spec, blocks = self.checkpoint.spec, self.checkpoint.weights if self.checkpoint.block_formats else None
        rows = head_size(spec, self._settings)
        return {layer: Part(spec, layer, self._bits, blocks, head_size=rows) for layer in (*range(spec.n_layers), None)}

    @property
    def _precision(self) -> str:
        """A quantised checkpoint's main format, and what any that the kernels lack are held as."""
        own = "float32" if self._bits == FLOAT_BITS else f"int{self._bits}"
        is_all_packed = self._packed and self.checkpoint.weights.matrix_formats() <= self._packed.keys()
        return " and ".join([*self._packed][:1] + [own] * (not is_all_packed))

    def _released_int4(self, shard: Shard, store: Store) -> dict[int | None, Part]:
        """Return the parts that are stored only as the first release wrote them, which had an LM head of 8 bits."""

        def stand_in(layer: int | None, bits: int) -> dict[int | None, Part]:
            if os.path.exists(store.folder / self._parts[layer].file_name):
                return {}
            older = Part(self.checkpoint.spec, layer, bits, int4_version=1)
            return {layer: older} if store.has(older.file_name, older.size) else {}

        found = dict[int | None, Part]()
        for layer in shard.layers:
            found |= stand_in(layer, 4)
        if found:
            logger.info("These int4 weights are of an earlier release. For better ones, delete %s", store.folder)
            found |= stand_in(None, 8) if shard.is_last_layer() else {}
        return found

    def _reader(self, converter: Converter, store: Store, parts: list[Part]) -> Reader:
        if self.checkpoint.block_formats:
            return partial(load_blocks, converter)
        if absent := [part for part in parts if not os.path.exists(store.folder / part.file_name)]:
            logger.info("Converting the weights, once, into %s", store.folder)
        for part in absent:  # before any is loaded, which keeps the peak of memory low
            converter.ensure(part, store)
        return partial(converter.load, store)

    def _exact(self, index: int, layer: LayerCosts) -> LayerCosts:
        """Return a layer's estimate with the padding of its weights and of its cache."""
        spec = self.checkpoint.spec
        part, cache = self._parts[index], mixer_of(spec.layers[index], self._settings).cache
        layer = replace(layer, weight_bytes=part.size, idle_bytes=part.idle_size)
        if cache.kind == CacheKind.STATE:
            return replace(layer, state_bytes=cache.size)
        if cache.is_scratch or not (token := cache.size // PAGE):
            return layer
        reserved, state = (size * token // layer.token_bytes for size in (layer.reserved_bytes, layer.state_bytes))
        return replace(layer, token_bytes=token, reserved_bytes=reserved, state_bytes=state)


def _prefill_chunk(spec: DecoderSpec) -> int:
    """It is doubled for an MoE that would give each expert too few positions."""
    shares = [experts.chosen / experts.count for layer in spec.layers if (experts := layer.ffn.experts)]
    return _PREFILL_CHUNK * (2 if _PREFILL_CHUNK * min(shares, default=1) < _FEWEST_TO_AN_EXPERT else 1)
