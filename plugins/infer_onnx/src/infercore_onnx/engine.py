"""The engine: converts a shard, opens its graph, and divides each batch into calls that the graph can take."""

import hashlib
import logging
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime

from infercore import Batch, Capabilities, EngineConfig, ModelError, Shard, TunedEngine
from infercore.contract import Array, Costs, LayerCosts
from infercore.engine import Embeddings, Footprint, LayerInputs, Store
from infercore.models import AttentionSpec, DecoderSpec, LatentAttentionSpec, LayerSpec
from infercore_onnx.cache import KVCache
from infercore_onnx.convert import convert
from infercore_onnx.decoder import Decoder
from infercore_onnx.layout import FLOAT_MATRICES, FORMAT_VERSION, Layout
from infercore_onnx.precision import PRECISIONS
from infercore_onnx.probe import read_speed
from infercore_onnx.session import WINDOW_EXCESS, open_session

logger = logging.getLogger("infercore.onnx")

_SPARE_SEQUENCES = 1024
_DRAFT_COST = 0.25


class OnnxEngine(TunedEngine):
    _cache: KVCache
    _decoder: Decoder
    _encoder: onnxruntime.InferenceSession | None = None

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        # A GGUF file is not quantised again. Quantised safetensors are mostly of models that would not fit as floats.
        is_kept = self.checkpoint.block_formats and not self.checkpoint.quant_method
        default = "none" if is_kept or config.is_encoder else "int8"  # which would move an encoder's vectors too far
        self._precision = PRECISIONS[config.quantize or default]
        self._footprint = Footprint(
            weight_size=self._precision.layers.loaded_size,
            table_size=self._precision.head.loaded_size,
            kv_size=4,
            spare_sequences=_SPARE_SEQUENCES,
        )
        self._embeddings: Embeddings | None = None
        self._layer_inputs: LayerInputs | None = None

    def costs(self) -> Costs:
        spec = self.checkpoint.spec
        for layer in spec.layers:
            _check_sizes(layer)
        costs = self._footprint.costs(spec, self.config)
        costs = costs.with_layers(map(self._with_float_matrices, costs.layers, spec.layers))
        # The embedding stays on disk.
        return replace(costs, first_bytes=0, tied_bytes=0, device=self.config.device or "cpu")

    def probe_speed(self) -> float | None:
        return read_speed(self.checkpoint.spec, self.costs(), self._precision, self.config)

    def prepare(self, shard: Shard) -> Capabilities:
        config, spec, costs = self.config, self.checkpoint.spec, self.costs()
        capabilities = self._footprint.capabilities(costs, shard, config)
        layout = Layout(spec, shard, self._precision)
        store = Store.for_model(config, FORMAT_VERSION)
        convert(self.checkpoint.weights, layout, store)
        if shard.is_first_layer():
            self._embeddings = Embeddings(self.checkpoint, store)
        if "layer_inputs" in spec.features:
            self._layer_inputs = LayerInputs(self.checkpoint, shard)
        graph = _graph_file(spec, layout, store)
        if costs.device.partition(":")[0] != "cpu":
            logger.warning(
                "The onnx engine's graph is made for CPUs, and on %s its attention may fail or fall back to the CPU. "
                "For a GPU, use --engine torch or mlx.",
                costs.device,
            )
        session = open_session(graph, costs.device, config.threads, shares_cores=len(shard.layers) < shard.n_layers)
        if spec.is_encoder:
            self._encoder = session
        else:
            self._cache = KVCache(layout.cache_shapes, config.max_context, config.max_sequences)
            self._decoder = Decoder(session, self._cache, layout)
        return replace(
            capabilities,
            precision=self._precision.name,
            draft_cost=_DRAFT_COST,
            draft_rows=1,  # a row of several positions has a call of its own, which reads every weight again
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        hidden = (
            self._embeddings.of(batch)
            if self._embeddings and batch.hidden is None
            else np.ascontiguousarray(batch.hidden, np.float32)
        )
        inputs, is_last = {"hidden": hidden}, batch.shard.is_last_layer()
        if self._encoder is not None:
            inputs["lengths"] = np.array([row.length for row in batch.rows], np.int64)
            return np.asarray(self._encoder.run(None, inputs | ({"wanted": wanted} if is_last else {}))[0])
        if self._layer_inputs is not None:
            inputs["embedded"], tables = self._layer_inputs.of(batch.tokens)
            inputs |= {f"input{layer}": table for layer, table in zip(batch.shard.layers, tables, strict=True)}
        if len(batch.rows) in (1, len(hidden)):  # one call, as in nearly every step
            return self._decoder.run(batch.rows, inputs, wanted if is_last else None)
        spans = list(batch.spans())
        calls = [[(row, span) for row, span in spans if row.length == 1]]
        calls += [[(row, span)] for row, span in spans if row.length > 1]
        results, order = [], []
        for call in filter(None, calls):
            positions = np.concatenate([np.arange(span.start, span.stop) for _, span in call])
            own = np.flatnonzero(np.isin(positions, wanted)) if is_last else None
            given = {name: array[positions] for name, array in inputs.items()}
            results.append(self._decoder.run([row for row, _ in call], given, own))
            order.append(positions if own is None else positions[own])
        ordered: Array = np.concatenate(results)[np.argsort(np.concatenate(order))]
        return ordered

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self._cache.copy(source, target, length)

    def move_cache(self, source: str, target: str, length: int) -> None:
        self._cache.move(source, target, length)

    def drop_cache(self, sequence_id: str) -> None:
        if self._encoder is None:
            self._cache.drop(sequence_id)

    def unload(self) -> None:
        for tables in (self._embeddings, self._layer_inputs):
            if tables is not None:
                tables.close()
        self._encoder = None
        if hasattr(self, "_decoder"):
            del self._decoder, self._cache

    def _with_float_matrices(self, costs: LayerCosts, layer: LayerSpec) -> LayerCosts:
        weights = sum(math.prod(layer.shapes[name]) for name in FLOAT_MATRICES if layer.names.parts(name))
        return replace(costs, weight_bytes=costs.weight_bytes + int(weights * (4 - self._footprint.weight_size)))


def _graph_file(spec: DecoderSpec, layout: Layout, store: Store) -> Path:
    """The graph is cached too, because importing `onnx` takes about as long as all the rest of a start."""

    def build() -> bytes:
        from infercore_onnx.graph import build_graph

        return build_graph(spec, layout)

    package = Path(__file__).parent
    builder = [path.read_text("utf-8") for path in (package / "layout.py", *sorted(package.glob("graph/*.py")))]
    key = _digest(f"{builder} {WINDOW_EXCESS} {spec} {[part.file_name for part in layout.graph_parts]}")
    return store.ensure_made(f"graph-{key}", ".onnx", build)


def _check_sizes(layer: LayerSpec) -> None:
    if isinstance(attention := layer.mixer, LatentAttentionSpec) and attention.key_size % 8:
        raise ModelError(f"ONNX Runtime needs a latent key whose size 8 divides, not {attention.key_size}.")
    if not isinstance(attention, AttentionSpec) or attention.is_bidirectional:
        return
    if attention.head_dim % (multiple := 16 if attention.rotary else 8):
        raise ModelError(f"ONNX Runtime needs a head size that {multiple} divides, not {attention.head_dim}.")
    if attention.rotary and (rotated := 2 * len(attention.rotary.frequencies)) % 16:
        raise ModelError(f"ONNX Runtime needs RoPE on a multiple of 16 dimensions, not {rotated}.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
