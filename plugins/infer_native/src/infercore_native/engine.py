"""The engine: converts a shard, loads it, and hands each batch to the kernels in one call."""

import logging

import numpy as np

from infercore import Batch, Capabilities, EngineConfig, Shard, TunedEngine
from infercore.contract import Array, Costs
from infercore.engine import Embeddings, Store
from infercore_native.cache import KVCache
from infercore_native.convert import Converter
from infercore_native.decoder import Decoder, workspace_widths
from infercore_native.layout import FORMAT_VERSION, Part, rounded_up
from infercore_native.structures import FLOAT_BITS, PAGE
from infercore_native.toolchain import find_toolchain, load_kernels

logger = logging.getLogger("infercore.native")

_PREFILL_CHUNK = 128  # as fast as a longer one, since its inputs stay in the cache, and it holds up other answers less
_BITS = {"none": FLOAT_BITS, "int8": 8, "int4": 4}
_VALUE_WIDTH = 64  # a head's values are padded to a multiple of it
_DRAFT_COSTS = {"AVX-512": 0.06, "AVX2": 0.15}


class NativeEngine(TunedEngine):
    _cache: KVCache
    _decoder: Decoder
    _embeddings: Embeddings

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._toolchain = find_toolchain(config.options.get("instructions", "best"))
        self._bits = _BITS[config.quantize or "int8"]

    def costs(self) -> Costs:
        spec, config = self.checkpoint.spec, self.config
        layer, attention, experts = Part(spec, 0, self._bits), spec.attention, spec.mlp.experts
        width = attention.head_dim + rounded_up(attention.head_dim, _VALUE_WIDTH)
        cache = attention.kv_heads * width * (4 if self._bits == FLOAT_BITS else 2)
        return Costs(
            layer_bytes=layer.size + PAGE * cache * config.max_sequences,  # with each sequence's unfilled page
            idle_bytes=layer.expert_size * (experts.count - experts.chosen) if experts else 0,
            head_bytes=Part(spec, None, self._bits).size,
            last_bytes=4 * _PREFILL_CHUNK * spec.vocab_size,
            stage_bytes=(_PREFILL_CHUNK + config.max_sequences) * sum(workspace_widths(spec).values()),
            cache_bytes=cache,
        )

    def prepare(self, shard: Shard) -> Capabilities:
        config, spec, costs, layers = self.config, self.checkpoint.spec, self.costs(), shard.get_layer_count()
        fixed = costs.memory(layers, first=shard.is_first_layer(), last=shard.is_last_layer())
        kv_tokens = config.kv_capacity(fixed, layers * costs.cache_bytes)
        kernels, store = load_kernels(self._toolchain, config.cache_dir), Store.for_model(config, FORMAT_VERSION)
        parts = [Part(spec, layer, self._bits) for layer in (*shard.layers, *[None] * shard.is_last_layer())]
        if not all(store.has(part.file_name, part.size) for part in parts):
            logger.info("Converting the weights, once, into %s", store.folder)
        if shard.is_first_layer():
            self._embeddings = Embeddings(self.checkpoint, store)
        for part in parts:
            Converter(self.checkpoint, kernels, config.threads).ensure(part, store)
        self._decoder = Decoder(kernels, spec, parts, store.folder, config.threads, is_half=self._bits != FLOAT_BITS)
        self._cache = KVCache(PAGE * layers * costs.cache_bytes)
        return Capabilities(
            kv_tokens=kv_tokens,
            prefill_chunk=_PREFILL_CHUNK,
            fork=True,
            rewind=True,
            reads_checkpoint=True,
            device=f"cpu with {self._toolchain.instructions}",
            precision="float32" if self._bits == FLOAT_BITS else f"int{self._bits}",
            weight_bytes=sum(part.size for part in parts) - layers * costs.idle_bytes,
            draft_cost=_DRAFT_COSTS[self._toolchain.instructions]
            * (spec.mlp.experts.chosen if spec.mlp.experts else 1),
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        self.check_inputs(batch)
        stream = self._embeddings.of(batch) if batch.hidden is None else np.array(batch.hidden, np.float32, order="C")
        return self._decoder.run(batch.rows, self._cache, stream, wanted)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self._cache.copy(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self._cache.move(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        self._cache.drop(sequence_id)

    def unload(self) -> None:
        vars(self).pop("_cache", None)
        for name in ("_decoder", "_embeddings"):
            if (held := vars(self).pop(name, None)) is not None:
                held.close()
