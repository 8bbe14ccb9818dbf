"""Grouped-query attention with all that `AttentionSpec` allows, and multi-head latent attention."""

from collections.abc import Iterator, Sequence

import mlx.core as mx

from infercore import Row
from infercore.models import AttentionSpec, GatedDeltaNetSpec, LatentAttentionSpec, LayerSpec, Rotary
from infercore_mlx.cache import KVCache, LayerCache
from infercore_mlx.weights import Loader

_LONGEST_FUSED_HEAD = 256
_SCORES_AT_ONCE = 1 << 25
"""For longer heads MLX makes the whole matrix of scores, so a prompt's queries are taken a few at a time."""

_attend = mx.fast.scaled_dot_product_attention


class Attention:
    """`kept_window` is how many positions its cache keeps. None is all."""

    def __init__(self, spec: AttentionSpec, load: Loader, kept_window: int | None) -> None:
        self._spec, self._kept_window, self._dtype = spec, kept_window, load.dtype
        self._qkv, self._out = load.linear("qkv"), load.linear("attention_out")
        self._gate = load.linear("gate") if load.has("gate") else None
        self._gains = [load.floats(name) for name in ("query_norm", "key_norm") if load.has(name)]
        self._sinks = load.floats("sinks", load.dtype) if load.has("sinks") else None
        self._epsilon = load.epsilon
        self._rope = None if spec.rotary is None else _Rope(spec.rotary, spec.head_dim)

    def new_cache(self) -> LayerCache:
        return KVCache([(self._spec.kv_heads, self._spec.head_dim)] * 2, self._kept_window, self._dtype)

    def __call__(self, x: mx.array, rows: Sequence[Row], positions: mx.array, caches: Sequence[LayerCache]) -> mx.array:
        """Take the rows' positions `[T, H]`, and each row's cache. With a `kv_source`, that is the source's."""
        spec, results = self._spec, list[mx.array]()
        queries, *new = self._heads(x, positions)
        for row, own, cache in _spans(rows, caches):
            if spec.kv_source is None:
                cache.write(row.start, [each[:, :, own] for each in new])
            for start, part in _pieces(row, queries[:, :, own]):
                end, first = start + part.shape[2], max(start + 1 - spec.window, 0) if spec.window else 0
                seen, mask = cache.read(first, end), _mask(first, start, end, spec.window)
                results.append(_attend(part, *seen, scale=spec.scale, mask=mask, sinks=self._sinks))
        joined = mx.concatenate(results, axis=2)[0].transpose(1, 0, 2).reshape(len(x), -1)
        return self._out(joined if self._gate is None else joined * mx.sigmoid(self._gate(x)))

    def _heads(self, x: mx.array, positions: mx.array) -> list[mx.array]:
        """Return the queries, and any keys and values, each `[1, heads, T, head_dim]`."""
        spec = self._spec
        # To the RoPE kernel each position is a sequence of its own, so one call rotates every row.
        heads = self._qkv(x).reshape(len(x), -1, 1, spec.head_dim)
        both, values = mx.split(heads, [min(spec.heads + spec.kv_heads, heads.shape[1])], axis=1)
        if self._gains:
            parts = zip(mx.split(both, [spec.heads], axis=1), self._gains, strict=False)
            normed = [mx.fast.rms_norm(part, gain, self._epsilon) for part, gain in parts]
            both = mx.concatenate(normed, axis=1).astype(self._dtype)
        if self._rope is not None:
            both = self._rope(both, positions)
        queries, keys = mx.split(both.transpose(2, 1, 0, 3), [spec.heads], axis=1)
        if scaling := spec.query_scaling:
            factors = 1 + scaling.beta * mx.log1p(positions // scaling.period)
            queries = (queries * factors[:, None]).astype(self._dtype)
        if spec.kv_source is not None:
            return [queries]
        if spec.value_norm:
            values = mx.fast.rms_norm(values, None, self._epsilon)
        return [queries, keys, values.transpose(2, 1, 0, 3)]


class LatentAttention:
    """The cache has one key for each position, whose latent is also its value."""

    def __init__(self, spec: LatentAttentionSpec, load: Loader) -> None:
        self._spec, self._dtype = spec, load.dtype
        self._qkv, self._out = load.linear("qkv"), load.linear("attention_out")
        self._query_up = (load.floats("query_norm"), load.linear("query_up")) if spec.query_rank else None
        self._key_gain, self._rope = load.floats("key_norm"), _Rope(spec.rotary, spec.rope_dim)
        self._key_up, self._value_up = (load.linear(name).by_head(spec.heads) for name in ("key_up", "value_up"))

    def new_cache(self) -> LayerCache:
        return KVCache([(1, self._spec.key_size)], None, self._dtype)

    def __call__(self, x: mx.array, rows: Sequence[Row], positions: mx.array, caches: Sequence[LayerCache]) -> mx.array:
        """Take the rows' positions `[T, H]`, and each row's cache."""
        spec, results = self._spec, list[mx.array]()
        queries, keys = self._heads(x, positions)
        for row, own, cache in _spans(rows, caches):
            cache.write(row.start, [keys[:, :, own]])
            for start, part in _pieces(row, queries[:, :, own]):
                (seen,) = cache.read(0, end := start + part.shape[2])
                mask = _mask(0, start, end, None)
                results.append(_attend(part, seen, seen[..., spec.rope_dim :], scale=spec.scale, mask=mask))
        return self._out(self._value_up(mx.concatenate(results, axis=2)[0]).swapaxes(0, 1).reshape(len(x), -1))

    def _heads(self, x: mx.array, positions: mx.array) -> tuple[mx.array, mx.array]:
        """Return the queries `[1, heads, T, key_size]`, and the keys `[1, 1, T, key_size]`."""
        spec, width = self._spec, self._spec.qkv_size
        queries, key_rope, latent = mx.split(self._qkv(x), [width - spec.key_size, width - spec.kv_rank], axis=1)
        if self._query_up is not None:
            gain, up = self._query_up
            queries = up(mx.fast.rms_norm(queries, gain, spec.epsilon).astype(self._dtype))
        query_rope, rest = mx.split(queries.reshape(len(x), spec.heads, -1), [spec.rope_dim], axis=2)
        rotated = self._rope(mx.concatenate([query_rope, key_rope[:, None]], axis=1)[:, :, None], positions)
        latent = mx.fast.rms_norm(latent, self._key_gain, spec.epsilon).astype(self._dtype)
        latents = mx.concatenate([self._key_up(rest.swapaxes(0, 1)), latent[None]])
        both = mx.concatenate([rotated.transpose(2, 1, 0, 3), latents[None]], axis=3)
        return both[:, :-1], both[:, -1:]


class _Rope:
    def __init__(self, rotary: Rotary, head_dim: int) -> None:
        self._size = size = 2 * len(rotary.frequencies)
        self._periods = 1 / mx.array(rotary.frequencies)
        magnitudes = [float(rotary.magnitude)] * size + [1.0] * (head_dim - size)
        self._magnitudes = None if rotary.magnitude == 1 else mx.array(magnitudes)

    def __call__(self, x: mx.array, positions: mx.array) -> mx.array:
        x = mx.fast.rope(x, self._size, traditional=False, base=None, scale=1, offset=positions, freqs=self._periods)
        return x if self._magnitudes is None else (x * self._magnitudes).astype(x.dtype)


def scores_bytes(layer: LayerSpec, pairs: int) -> int:
    """The workspace for the scores and their softmax, where a row has at most so many `pairs` of positions."""
    if isinstance(mixer := layer.mixer, GatedDeltaNetSpec):
        return 0
    size = mixer.head_dim if isinstance(mixer, AttentionSpec) else mixer.key_size
    return 2 * 4 * min(_SCORES_AT_ONCE, mixer.heads * pairs) if size > _LONGEST_FUSED_HEAD else 0


def _spans(rows: Sequence[Row], caches: Sequence[LayerCache]) -> Iterator[tuple[Row, slice, KVCache]]:
    """Yield each row with its place among the batch's positions, and its cache."""
    end = 0
    for row, cache in zip(rows, caches, strict=True):
        assert isinstance(cache, KVCache)
        yield row, slice(end, end := end + row.length), cache


def _pieces(row: Row, queries: mx.array) -> list[tuple[int, mx.array]]:
    """Return the row's queries for each call of the kernel, after the position of the first."""
    _, heads, length, size = queries.shape
    step = max(_SCORES_AT_ONCE // (heads * (row.start + length)), 1)
    if size <= _LONGEST_FUSED_HEAD or length <= step:
        return [(row.start, queries)]
    return [(row.start + at, queries[:, :, at : at + step]) for at in range(0, length, step)]


def _mask(first: int, start: int, end: int, window: int | None) -> str | mx.array | None:
    """For the queries from `start` and the keys from `first`, both up to `end`."""
    if end - start == 1:
        return None
    if window is None or end <= window:
        return "causal"
    behind = mx.arange(start, end)[:, None] - mx.arange(first, end)
    return (behind >= 0) & (behind < window)
