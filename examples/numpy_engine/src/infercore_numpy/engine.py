"""One decoder for any range of layers, of the families that need no further features."""

import math
from collections.abc import Callable

import numpy as np

from infercore import Batch, Capabilities, Row, Shard, TunedEngine
from infercore.contract import Array
from infercore.models import Affine

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}


def in_float32(parts: dict[str, Affine]) -> dict[str, Affine]:
    return {name: Affine(part.weight.astype(np.float32), part.bias) for name, part in parts.items()}


def biased(x: Array, part: Affine) -> Array:
    return x if part.bias is None else x + part.bias.astype(np.float32)


def linear(x: Array, part: Affine) -> Array:
    return biased(x @ part.weight.T, part)


class NumpyEngine(TunedEngine):
    def prepare(self, shard: Shard) -> Capabilities:
        self.spec, weights = self.checkpoint.spec, self.checkpoint.weights
        if shard.is_first_layer():
            self.embedding, self.positions = weights.embedding(), weights.positions()
        self.layers = [in_float32(weights.layer(index)) for index in shard.layers]
        self.head = in_float32(weights.head()) if shard.is_last_layer() else None
        rotary = self.spec.attention.rotary
        self.rotary = rotary and rotary.tables(self.config.max_context)
        self.caches: dict[str, dict[int, Array]] = {}  # for each sequence and layer, [positions, 2 * kv_heads, size]
        return Capabilities(fork=True, rewind=True, reads_checkpoint=True, device="cpu", precision="float32")

    def forward(self, batch: Batch, wanted: Array) -> Array:
        x, mlp = self.embed(batch) if batch.hidden is None else batch.hidden.astype(np.float32), self.spec.mlp
        for index, layer in enumerate(self.layers):
            qkv = linear(self.norm(x, layer["attention_norm"]), layer["qkv"])
            attended = np.concatenate([self.attend(index, row, qkv[span]) for row, span in batch.spans()])
            x = x + linear(attended, layer["attention_out"])
            inner = linear(self.norm(x, layer["mlp_norm"]), layer["mlp_in"])
            active = ACTIVATIONS[mlp.activation](inner[:, : mlp.size])
            x = x + linear(active * inner[:, mlp.size :] if mlp.gated else active, layer["mlp_out"])
        return x if self.head is None else linear(self.norm(x[wanted], self.head["final_norm"]), self.head["head"])

    def embed(self, batch: Batch) -> Array:
        x: Array = self.embedding[batch.tokens].astype(np.float32)
        if self.positions is not None:
            x += self.positions[[row.start + i for row in batch.rows for i in range(row.length)]].astype(np.float32)
        return x

    def norm(self, x: Array, gain: Affine) -> Array:
        if self.spec.norm.kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        return biased(x / np.sqrt((x * x).mean(-1, keepdims=True) + self.spec.norm.epsilon) * gain.weight, gain)

    def attend(self, layer: int, row: Row, qkv: Array) -> Array:
        spec, end = self.spec.attention, row.start + row.length
        heads = qkv.reshape(row.length, -1, spec.head_dim)  # the queries, the keys, and then the values
        if self.rotary:
            cos, sin = (table[row.start : end, None] for table in self.rotary)
            turned = heads[:, : spec.heads + spec.kv_heads, : 2 * cos.shape[-1]]
            a, b = np.split(turned, 2, axis=-1)
            turned[:] = np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
        cache, new = self.caches.setdefault(row.sequence_id, {}), heads[:, spec.heads :]
        cache[layer] = np.concatenate([cache.get(layer, new)[: row.start], new])  # the cut is what rewinds
        keys, values = np.split(cache[layer].swapaxes(0, 1).repeat(spec.heads // spec.kv_heads, axis=0), 2)
        scores = heads[:, : spec.heads].swapaxes(0, 1) @ keys.swapaxes(1, 2) * spec.scale
        scores[:, np.arange(end) > np.arange(row.start, end)[:, None]] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        attended: Array = weights / weights.sum(-1, keepdims=True) @ values
        return attended.swapaxes(0, 1).reshape(row.length, -1)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        self.caches[target] = {layer: cached[:length].copy() for layer, cached in self.caches[source].items()}

    def move_cache(self, source: str, target: str, length: int) -> None:
        self.copy_cache(source, target, length)
        self.drop_cache(source)

    def drop_cache(self, sequence_id: str) -> None:
        self.caches.pop(sequence_id, None)
