"""Draws on the device the token that the core's sampler would. infercore.sampling.noise defines the hash."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from infercore import EngineError, Sampler, SamplerSettings
from infercore.sampling import NumpySampler, Steering, noise_key
from infercore_mlx.steering import steer

_NOT_FINITE, _NONE_ALLOWED = -1, -2  # drawn in place of a token
_ERRORS = {
    _NOT_FINITE: "The model gave a logit that is not finite. Its weights may be damaged.",
    _NONE_ALLOWED: "The model gave no chance to any token that the request allows.",
}


@dataclass(frozen=True)
class Drawn:
    """`tokens` is int32 `[N]`. `faults` says why the host failed to sample a row, by its index."""

    tokens: mx.array
    faults: dict[int, str]

    def read(self) -> list[int | str]:
        """Wait for the device, and return each row's token, or why it has none."""
        tokens: list[int] = np.array(self.tokens).tolist()
        return [self.faults.get(index) or _ERRORS.get(token, token) for index, token in enumerate(tokens)]


def sample(logits: mx.array, samplers: Sequence[Sampler]) -> Drawn:
    """Take `[N, V]`. Only a row with logit processors makes the host wait."""
    settings = [sampler.settings for sampler in samplers]
    ids = mx.arange(logits.shape[1], dtype=mx.uint32)
    scores = logits.astype(mx.float32)
    if min(sizes := [each.vocab_size or ids.size for each in settings]) < ids.size:
        scores = mx.where(ids < _column(sizes), scores, -math.inf)
    top = scores.max(axis=1, keepdims=True)
    is_sound = mx.isfinite(top[:, 0]) & ~mx.isnan(scores).any(axis=1)
    steerings = {index: found for index, sampler in enumerate(samplers) if (found := _device_steering(sampler))}
    if steerings:
        scores = steer(scores, steerings)
        top = scores.max(axis=1, keepdims=True)
    if not all(each.is_greedy for each in settings):
        scaled = (scores - top) / _column([1.0 if each.is_greedy else float(each.temperature) for each in settings])
        keys = [noise_key(each.settings.seed, each.settings.choice, each.position) for each in samplers]
        noisy = scaled + _gumbel(mx.array(keys, mx.uint32)[:, None], ids)
        noisy = mx.where(scaled >= _floor(scaled, settings), noisy, -math.inf)
        scores = mx.where(_column([each.is_greedy for each in settings]), scores, noisy)
    tokens = scores.argmax(axis=1).astype(mx.int32)
    if steerings:
        tokens = mx.where(top[:, 0] > -math.inf, tokens, _NONE_ALLOWED)
    tokens = mx.where(is_sound, tokens, _NOT_FINITE)
    faults = {}
    for index, sampler in enumerate(samplers):
        if sampler.is_steered and index not in steerings:
            try:
                tokens[index] = sampler.sample(np.array(logits[index].astype(mx.float32))).item()
            except EngineError as error:
                faults[index] = str(error)
    return Drawn(tokens, faults)


def _device_steering(sampler: Sampler) -> Steering | None:
    steering = sampler.steering if isinstance(sampler, NumpySampler) else None
    return None if steering is None or steering.processors else steering


def _floor(scaled: mx.array, settings: Sequence[SamplerSettings]) -> mx.array:
    """The least logit that top-k, top-p and min-p leave, as `[N, 1]`."""
    floor, size = _column([math.log(each.min_p) if each.min_p else -math.inf for each in settings]), scaled.shape[1]
    counts = [each.top_k if 0 < each.top_k < size else size for each in settings]
    if min(counts) == size and all(each.top_p == 1 for each in settings):
        return floor
    ranked = -mx.sort(-scaled, axis=1)
    last = _column(counts) - 1
    mass = mx.where(ranked >= mx.take_along_axis(ranked, last, axis=1), mx.exp(ranked), 0).cumsum(axis=1)
    top_p = _column([float(each.top_p) for each in settings])
    reached = (mass < top_p * mass[:, -1:]).sum(axis=1, keepdims=True)
    last = mx.where(top_p < 1, mx.minimum(reached, last), last)
    return mx.maximum(floor, mx.take_along_axis(ranked, last, axis=1))


def _gumbel(keys: mx.array, ids: mx.array) -> mx.array:
    h = _rotate(_rotate(ids * _word(0xCC9E2D51), 15) * _word(0x1B873593) ^ keys, 13) * 5 + _word(0xE6546B64)
    h = h ^ 20  # the key's length in bytes
    h = (h ^ (h >> 16)) * _word(0x85EBCA6B)
    h = (h ^ (h >> 13)) * _word(0xC2B2AE35)
    uniform = (((h ^ (h >> 16)) >> 9).astype(mx.float32) + 0.5) * 2.0**-23
    return -mx.log(-mx.log(uniform))


def _rotate(words: mx.array, bits: int) -> mx.array:
    return (words << bits) | (words >> (32 - bits))


def _word(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


def _column(values: Sequence[float]) -> mx.array:
    return mx.array(list(values))[:, None]
