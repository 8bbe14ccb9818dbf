"""The one model path, for every family and layer range. It only builds MLX's lazy graph."""

import math
import sys
from collections.abc import Callable, Sequence

import mlx.core as mx

from infercore import Row
from infercore.models import DecoderSpec, Rotary
from infercore_mlx.cache import KVCache
from infercore_mlx.weights import Gain, Layer, Weights

_WORTH_SORTING = 64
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
        rotaries = enumerate(layer.attention.rotary for layer in weights.layers)
        self._turns = {index: _turns(rotary, spec.attention.head_dim) for index, rotary in rotaries if rotary}

    def run(self, rows: Sequence[Row], inputs: mx.array, wanted: mx.array | None) -> mx.array:
        """Take ids `[T]` on the first shard, and float32 states `[T, H]` on the others.

        The last shard returns float32 logits of the positions in `wanted`, or of all if that is None.
        """
        weights, x = self._weights, inputs
        positions = mx.array([row.start + offset for row in rows for offset in range(row.length)])
        if weights.embedding is not None:
            x = weights.embedding.parts[0].rows(inputs).astype(mx.float32) * self._spec.embedding_scale
        if weights.positions is not None:
            x = x + weights.positions[positions]
        for index, layer in enumerate(weights.layers):
            normed = self._norm(x, layer.gains["attention_norm"]).astype(self._dtype)
            attended = layer.attention_out(self._attend(index, rows, positions, layer.qkv(normed)))
            x = x + self._norm(attended, layer.gains.get("attention_post_norm"))
            if "mlp_norm" in layer.gains:
                normed = self._norm(x, layer.gains["mlp_norm"]).astype(self._dtype)
            x = x + self._norm(self._mlp(layer, normed), layer.gains.get("mlp_post_norm"))
        if weights.head is None:
            return x
        norm, head = weights.head
        if wanted is not None and wanted.size == 0:
            return mx.zeros((0, self._spec.vocab_size))
        return head(self._norm(x if wanted is None else x[wanted], norm).astype(self._dtype)).astype(mx.float32)

    def _norm(self, x: mx.array, gain: Gain | None) -> mx.array:
        """With a gain, the result is float32."""
        if gain is None:
            return x
        norm, x = self._spec.norm, x.astype(mx.float32)
        if norm.kind == "layer":
            return mx.fast.layer_norm(x, gain.weight, gain.bias, norm.epsilon)
        normed = mx.fast.rms_norm(x, gain.weight, norm.epsilon)
        return normed if gain.bias is None else normed + gain.bias

    def _activate(self, inner: mx.array) -> mx.array:
        mlp = self._spec.mlp
        active = _ACTIVATIONS[mlp.activation](inner[..., : mlp.size])
        return active * inner[..., mlp.size :] if mlp.gated else active

    def _mlp(self, layer: Layer, x: mx.array) -> mx.array:
        if (spec := self._spec.mlp.experts) is None or layer.router is None:
            return layer.mlp_out(self._activate(layer.mlp_in(x)))
        shares = mx.softmax(x.astype(mx.float32) @ layer.router.T, axis=1)
        chosen = mx.argpartition(-shares, spec.chosen - 1, axis=1)[:, : spec.chosen]
        shares = mx.take_along_axis(shares, chosen, axis=1)
        if spec.renormalise:
            shares = shares / shares.sum(axis=1, keepdims=True)
        sorts = chosen.size >= _WORTH_SORTING  # then an expert's weights are read once for all its positions
        order = mx.argsort(chosen.flatten()) if sorts else mx.arange(chosen.size)
        experts, (first,), (second,) = chosen.flatten()[order], layer.mlp_in.parts, layer.mlp_out.parts
        results = second.routed(
            self._activate(first.routed(x[order // spec.chosen, None], experts, sorts)), experts, sorts
        )
        results = results[mx.argsort(order)] if sorts else results
        return (results.reshape(len(x), spec.chosen, -1) * shares[..., None]).sum(axis=1)

    def _attend(self, index: int, rows: Sequence[Row], positions: mx.array, qkv: mx.array) -> mx.array:
        layer = self._weights.layers[index]
        spec = layer.attention
        # To the rotary kernel each position is a sequence of its own, so one call turns every row.
        heads = qkv.reshape(len(qkv), -1, 1, spec.head_dim)
        turned, values = mx.split(heads, [spec.heads + spec.kv_heads], axis=1)
        if "query_norm" in layer.gains:
            own_gains = zip(mx.split(turned, [spec.heads], axis=1), ("query_norm", "key_norm"), strict=True)
            normed = [
                mx.fast.rms_norm(part, layer.gains[name].weight, self._spec.norm.epsilon) for part, name in own_gains
            ]
            turned = mx.concatenate(normed, axis=1).astype(self._dtype)
        if spec.rotary is not None:
            periods, magnitudes = self._turns[index]
            turned = mx.fast.rope(
                turned, 2 * periods.size, traditional=False, base=None, scale=1, offset=positions, freqs=periods
            )
            turned = turned if spec.rotary.magnitude == 1 else (turned * magnitudes).astype(self._dtype)
        queries, keys = mx.split(turned.transpose(2, 1, 0, 3), [spec.heads], axis=1)
        values = values.transpose(2, 1, 0, 3)
        results, end = [], 0
        for row in rows:
            own, first = slice(end, end := end + row.length), max(row.start + 1 - (spec.window or sys.maxsize), 0)
            cached = self.cache.extend(row.sequence_id, index, row.start, keys[:, :, own], values[:, :, own])
            seen, mask = [array[:, :, first:] for array in cached] if first else cached, _mask(row, first, spec.window)
            results.append(mx.fast.scaled_dot_product_attention(queries[:, :, own], *seen, scale=spec.scale, mask=mask))
        joined = mx.concatenate(results, axis=2) if len(results) > 1 else results[0]
        return joined[0].transpose(1, 0, 2).reshape(len(qkv), -1)


def _mask(row: Row, first: int, window: int | None) -> str | mx.array | None:
    """For the keys from `first` on."""
    if row.length == 1:
        return None
    if window is None or (end := row.start + row.length) <= window:
        return "causal"
    behind = mx.arange(row.start, end)[:, None] - mx.arange(first, end)
    return (behind >= 0) & (behind < window)


def _turns(rotary: Rotary, head_dim: int) -> tuple[mx.array, mx.array]:
    """The periods that MLX's kernel takes, and what each dimension is then multiplied by."""
    size = 2 * len(rotary.frequencies)
    return 1 / mx.array(rotary.frequencies), mx.array([float(rotary.magnitude)] * size + [1.0] * (head_dim - size))
