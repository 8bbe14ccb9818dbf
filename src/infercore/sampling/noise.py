"""Gumbel noise from a counter-based hash, so that every device can draw the same token.

The hash is MurmurHash3_x86_32, with hash seed 0, of five little-endian 32-bit words: the seed's low
half, its high half, the choice index, the position and the token id. The top 23 bits give a uniform
number, `(bits + 0.5) / 2**23`, which float32 holds exactly and which is never 0 or 1.
"""

from typing import TypeVar

import numpy as np

from infercore.contract import Array

_Words = TypeVar("_Words", int, Array)
_MASK = 0xFFFFFFFF
_KEY_BYTES = 20


def noise_key(seed: int, choice: int, position: int) -> int:
    """Return the hash's 32-bit state after the first four words. A device that samples goes on from here."""
    state = 0
    for word in (seed & _MASK, seed >> 32, choice, position):
        state = _absorb(state, word)
    return state


def hash_tokens(seed: int, choice: int, position: int, tokens: Array) -> Array:
    """Return the uint32 hash for each id in `tokens`."""
    h = _absorb(noise_key(seed, choice, position), tokens.astype(np.uint32))
    h ^= _KEY_BYTES
    h ^= h >> 16
    h *= np.uint32(0x85EBCA6B)
    h ^= h >> 13
    h *= np.uint32(0xC2B2AE35)
    h ^= h >> 16
    return h


def gumbel_noise(seed: int, choice: int, position: int, tokens: Array) -> Array:
    """Return a standard Gumbel float32 for each id in `tokens`."""
    bits = hash_tokens(seed, choice, position, tokens) >> 9
    uniform = (bits.astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    noise: Array = -np.log(-np.log(uniform))
    return noise


def _absorb(state: int, word: _Words) -> _Words:
    block = _wrap(_rotate(_wrap(word * 0xCC9E2D51), 15) * 0x1B873593)
    mixed: _Words = _wrap(_rotate(block ^ state, 13) * 5 + 0xE6546B64)
    return mixed


def _rotate(word: _Words, bits: int) -> _Words:
    rotated: _Words = _wrap(word << bits) | (word >> (32 - bits))
    return rotated


def _wrap(word: _Words) -> _Words:
    return word & _MASK if isinstance(word, int) else word  # a uint32 array wraps by itself
