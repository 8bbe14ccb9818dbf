"""The one model path, for every family and layer range. It only builds MLX's lazy graph."""

import math
from collections.abc import Callable, Sequence

import mlx.core as mx

from infercore import Row
from infercore.models import DecoderSpec
from infercore_mlx.cache import KVCache
from infercore_mlx.weights import Gain, Weights

_ACTIVATIONS: dict[str, Callable[[mx.array], mx.array]] = {
    "silu": lambda x: x * mx.sigmoid(x),
    "gelu": lambda x: x * (1 + mx.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "relu": lambda x: mx.maximum(x, 0),
}


class Decoder:
    """The products see a batch as `T` flat positions, so its rows share one reading of the weights.

    The residual stream is float32, and all else is `dtype`.
    """

    def __init__(self, spec: DecoderSpec, weights: Weights, dtype: mx.Dtype) -> None:
        self._spec, self._weights, self._dtype = spec, weights, dtype
        self.cache = KVCache(spec.attention, len(weights.layers), dtype)
        rotary = spec.attention.rotary
        self._periods = None if rotary is None else mx.array([1 / frequency for frequency in rotary.frequencies])

    def run(self, rows: Sequence[Row], inputs: mx.array, wanted: mx.array | None) -> mx.array:
        """Take ids `[T]` on the first shard, and float32 states `[T, H]` on the others.

        The last shard returns float32 logits of the positions in `wanted`, or of all if that is None.
        """
        weights, mlp = self._weights, self._spec.mlp
        positions = mx.array([row.start + offset for row in rows for offset in range(row.length)])
        x = inputs if weights.embedding is None else weights.embedding.parts[0].rows(inputs).astype(mx.float32)
        if weights.positions is not None:
            x = x + weights.positions[positions]
        for index, layer in enumerate(weights.layers):
            x = x + layer.attention_out(
                self._attend(index, rows, positions, layer.qkv(self._norm(x, layer.attention_norm)))
            )
            inner = layer.mlp_in(self._norm(x, layer.mlp_norm))
            active = _ACTIVATIONS[mlp.activation](inner[:, : mlp.size])
            x = x + layer.mlp_out(active * inner[:, mlp.size :] if mlp.gated else active)
        if weights.head is None:
            return x
        norm, head = weights.head
        if wanted is not None and wanted.size == 0:
            return mx.zeros((0, self._spec.vocab_size))
        return head(self._norm(x if wanted is None else x[wanted], norm)).astype(mx.float32)

    def _norm(self, x: mx.array, gain: Gain) -> mx.array:
        norm = self._spec.norm
        if norm.kind == "layer":
            return mx.fast.layer_norm(x, gain.weight, gain.bias, norm.epsilon).astype(self._dtype)
        normed = mx.fast.rms_norm(x, gain.weight, norm.epsilon)
        return (normed if gain.bias is None else normed + gain.bias).astype(self._dtype)

    def _attend(self, layer: int, rows: Sequence[Row], positions: mx.array, qkv: mx.array) -> mx.array:
        spec = self._spec.attention
        # To the rotary kernel each position is a sequence of its own, so one call turns every row.
        heads = qkv.reshape(len(qkv), -1, 1, spec.head_dim)
        turned, values = mx.split(heads, [spec.heads + spec.kv_heads], axis=1)
        if self._periods is not None:
            size = 2 * self._periods.size
            turned = mx.fast.rope(
                turned, size, traditional=False, base=None, scale=1, offset=positions, freqs=self._periods
            )
        queries, keys = mx.split(turned.transpose(2, 1, 0, 3), [spec.heads], axis=1)
        values = values.transpose(2, 1, 0, 3)
        results, end = [], 0
        for row in rows:
            own = slice(end, end := end + row.length)
            seen = self.cache.extend(row.sequence_id, layer, row.start, keys[:, :, own], values[:, :, own])
            mask = "causal" if row.length > 1 else None
            results.append(mx.fast.scaled_dot_product_attention(queries[:, :, own], *seen, scale=spec.scale, mask=mask))
        joined = mx.concatenate(results, axis=2) if len(results) > 1 else results[0]
        return joined[0].transpose(1, 0, 2).reshape(len(qkv), -1)
