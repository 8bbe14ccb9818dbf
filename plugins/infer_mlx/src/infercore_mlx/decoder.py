"""The one model path, for every family and layer range. It queues work on the device."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from infercore import EngineConfig, Row, Shard
from infercore.engine import LayerInputs
from infercore.models import AttentionSpec, Checkpoint, LatentAttentionSpec, LayerSpec
from infercore_mlx.attention import Attention, LatentAttention
from infercore_mlx.cache import Caches, LayerCache
from infercore_mlx.delta_net import GatedDeltaNet
from infercore_mlx.mlp import LayerInput, Mlp, MoE
from infercore_mlx.precision import Precision
from infercore_mlx.weights import Loader


class Layer:
    """A mixer and a feed-forward network, each with its norms."""

    def __init__(self, spec: LayerSpec, load: Loader, config: EngineConfig) -> None:
        mixer, ffn, self._dtype = spec.mixer, spec.ffn, load.dtype
        self.mixer: Attention | LatentAttention | GatedDeltaNet
        if isinstance(mixer, AttentionSpec):
            self.mixer = Attention(mixer, load, config.kept_window(mixer))
        elif isinstance(mixer, LatentAttentionSpec):
            self.mixer = LatentAttention(mixer, load)
        else:
            self.mixer = GatedDeltaNet(mixer, load)
        self._ffn = MoE(ffn, ffn.experts, load) if ffn.experts else Mlp(ffn, load)
        self._mixer_norm = load.norm("attention_norm")
        self._ffn_norm = load.norm("mlp_norm") if load.has("mlp_norm") else None
        self._mixer_post_norm, self._ffn_post_norm = map(load.any_norm, ("attention_post_norm", "mlp_post_norm"))
        self._input = LayerInput(ffn, load) if spec.input_size else None
        self._scale = load.floats("layer_scale") if load.has("layer_scale") else None

    def __call__(
        self, x: mx.array, rows: Sequence[Row], positions: mx.array, caches: Sequence[LayerCache], *inputs: mx.array
    ) -> mx.array:
        """Any `inputs` are the `e` and `t` of `LayerSpec`."""
        normed = self._mixer_norm(x).astype(self._dtype)
        x = x + self._mixer_post_norm(self.mixer(normed, rows, positions, caches))
        normed = self._ffn_norm(x).astype(self._dtype) if self._ffn_norm else normed
        x = x + self._ffn_post_norm(self._ffn(normed, x) if isinstance(self._ffn, MoE) else self._ffn(normed))
        if self._input is not None:
            x = x + self._input(x, *inputs)
        return x if self._scale is None else x * self._scale


class Decoder:
    """The matmuls see a batch as `T` flat positions, so its rows share one reading of the weights.

    The residual stream is float32, and the matmuls have the precision's dtype.
    """

    def __init__(self, checkpoint: Checkpoint, shard: Shard, precision: Precision, config: EngineConfig) -> None:
        self._spec = spec = checkpoint.spec
        load, is_first, self._dtype = Loader(checkpoint, precision), shard.is_first_layer(), precision.floats
        self._embedding = load.linear("embedding") if is_first else None
        self._positions = load.floats("positions") if is_first and spec.names.positions else None
        self._layers = layers = [Layer(spec.layers[i], Loader(checkpoint, precision, i), config) for i in shard.layers]
        self._head = None
        if shard.is_last_layer():
            tied = self._embedding if spec.names.head == spec.names.embedding else None
            self._head = load.norm("final_norm"), tied or load.linear("head")
        self._inputs = LayerInputs(checkpoint, shard) if "layer_inputs" in spec.features else None
        sources = [_cache_owner(spec.layers[index], index) for index in shard.layers]
        owners = list(dict.fromkeys(sources))
        self._cache_places = [owners.index(source) for source in sources]
        self.caches = Caches(lambda: [layers[index - shard.start_layer].mixer.new_cache() for index in owners])

    def run(self, rows: Sequence[Row], tokens: mx.array, hidden: mx.array | None, wanted: mx.array | None) -> mx.array:
        """Take ids `[T]`, and on every shard but the first float32 states `[T, H]`, and queue the rows.

        The last shard returns float32 logits of the positions in `wanted`, or of all if that is None.
        """
        positions = mx.array([row.start + offset for row in rows for offset in range(row.length)])
        x = self._embed(tokens, positions) if hidden is None else hidden
        caches = [self.caches.of(row.sequence_id) for row in rows]
        for layer, place, inputs in zip(self._layers, self._cache_places, self._layer_inputs(tokens), strict=True):
            x = layer(x, rows, positions, [each[place] for each in caches], *inputs)
        for row, each in zip(rows, caches, strict=True):
            for cache in each:
                cache.end_step(row.start + row.length)
        result = self._finish(x, wanted)
        mx.async_eval(result, [cache.arrays for each in caches for cache in each])
        return result

    def close(self) -> None:
        if self._inputs is not None:
            self._inputs.close()

    def _embed(self, tokens: mx.array, positions: mx.array) -> mx.array:
        assert self._embedding is not None
        x = self._embedding.parts[0].rows(tokens).astype(mx.float32) * self._spec.embedding_scale
        return x if self._positions is None else x + self._positions[positions]

    def _layer_inputs(self, tokens: mx.array) -> Sequence[tuple[mx.array, ...]]:
        """The host reads them from disk, so this alone waits for the device, if that is still drawing the tokens."""
        if self._inputs is None:
            return [()] * len(self._layers)
        embedded, tables = map(mx.array, self._inputs.of(np.array(tokens, np.int64)))
        embedded = embedded.astype(self._dtype)
        return [(embedded, tables[index]) for index in range(len(self._layers))]

    def _finish(self, x: mx.array, wanted: mx.array | None) -> mx.array:
        if self._head is None:
            return x
        if wanted is not None and wanted.size == 0:
            return mx.zeros((0, self._spec.vocab_size))
        norm, head = self._head
        logits = head(norm(x if wanted is None else x[wanted]).astype(self._dtype)).astype(mx.float32)
        return cap * mx.tanh(logits / cap) if (cap := self._spec.logit_cap) else logits


def _cache_owner(layer: LayerSpec, index: int) -> int:
    source = layer.mixer.kv_source if isinstance(layer.mixer, AttentionSpec) else None
    return index if source is None else source
