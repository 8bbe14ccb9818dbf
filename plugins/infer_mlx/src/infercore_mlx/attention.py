"""Grouped-query attention, with any of RoPE, a sliding window, norms on its heads and a gate."""

from collections.abc import Sequence

import mlx.core as mx

from infercore import Row
from infercore.models import AttentionSpec, Rotary
from infercore_mlx.cache import KVCache, LayerCache
from infercore_mlx.weights import Loader


class Attention:
    """`kept_window` is how many positions its cache keeps. None is all."""

    def __init__(self, spec: AttentionSpec, load: Loader, kept_window: int | None) -> None:
        self._spec, self._kept_window, self._dtype = spec, kept_window, load.dtype
        self._qkv, self._out = load.linear("qkv"), load.linear("attention_out")
        self._gate = load.linear("gate") if load.has("gate") else None
        self._gains = [load.floats(name) for name in ("query_norm", "key_norm") if load.has(name)]
        self._epsilon = load.epsilon
        self._rope = None if spec.rotary is None else _Rope(spec.rotary, spec.head_dim)

    def new_cache(self) -> LayerCache:
        return KVCache(self._spec, self._kept_window, self._dtype)

    def __call__(self, x: mx.array, rows: Sequence[Row], positions: mx.array, caches: Sequence[LayerCache]) -> mx.array:
        """Take the rows' positions `[T, H]`, and each row's cache."""
        spec = self._spec
        # To the RoPE kernel each position is a sequence of its own, so one call rotates every row.
        heads = self._qkv(x).reshape(len(x), -1, 1, spec.head_dim)
        both, values = mx.split(heads, [spec.heads + spec.kv_heads], axis=1)
        if self._gains:
            parts = zip(mx.split(both, [spec.heads], axis=1), self._gains, strict=True)
            normed = [mx.fast.rms_norm(part, gain, self._epsilon) for part, gain in parts]
            both = mx.concatenate(normed, axis=1).astype(self._dtype)
        if self._rope is not None:
            both = self._rope(both, positions)
        queries, keys = mx.split(both.transpose(2, 1, 0, 3), [spec.heads], axis=1)
        values = values.transpose(2, 1, 0, 3)
        results, end = [], 0
        for row, cache in zip(rows, caches, strict=True):
            assert isinstance(cache, KVCache)
            own, first = slice(end, end := end + row.length), max(row.start + 1 - spec.window, 0) if spec.window else 0
            seen, mask = cache.extend(row.start, keys[:, :, own], values[:, :, own], first), self._mask(row, first)
            results.append(mx.fast.scaled_dot_product_attention(queries[:, :, own], *seen, scale=spec.scale, mask=mask))
        joined = mx.concatenate(results, axis=2)[0].transpose(1, 0, 2).reshape(len(x), -1)
        return self._out(joined if self._gate is None else joined * mx.sigmoid(self._gate(x)))

    def _mask(self, row: Row, first: int) -> str | mx.array | None:
        """For the keys from `first` on."""
        if row.length == 1:
            return None
        if (window := self._spec.window) is None or (end := row.start + row.length) <= window:
            return "causal"
        behind = mx.arange(row.start, end)[:, None] - mx.arange(first, end)
        return (behind >= 0) & (behind < window)


class _Rope:
    def __init__(self, rotary: Rotary, head_dim: int) -> None:
        self._size = size = 2 * len(rotary.frequencies)
        self._periods = 1 / mx.array(rotary.frequencies)
        magnitudes = [float(rotary.magnitude)] * size + [1.0] * (head_dim - size)
        self._magnitudes = None if rotary.magnitude == 1 else mx.array(magnitudes)

    def __call__(self, x: mx.array, positions: mx.array) -> mx.array:
        x = mx.fast.rope(x, self._size, traditional=False, base=None, scale=1, offset=positions, freqs=self._periods)
        return x if self._magnitudes is None else (x * self._magnitudes).astype(x.dtype)
