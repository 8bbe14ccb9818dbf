"""The core sampler's Gumbel noise, from the MurmurHash3 that `infercore.sampling.noise` describes."""

import triton
import triton.language as tl


@triton.jit
def noise_key(words: tl.tensor) -> tl.tensor:
    """Return the hash's state after four words: the seed's two halves, the choice and the position."""
    state = tl.full((), 0, tl.uint32)
    for index in tl.static_range(4):
        state = _absorb(state, tl.load(words + index))
    return state


@triton.jit
def gumbel_noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    state = _absorb(key, tokens) ^ 20
    state = (state ^ (state >> 16)) * 0x85EBCA6B
    state = (state ^ (state >> 13)) * 0xC2B2AE35
    uniform = (((state ^ (state >> 16)) >> 9).to(tl.float32) + 0.5) * (1 / 8388608)
    return -tl.log(-tl.log(uniform))


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    return _roll((_roll(word.to(tl.uint32) * 0xCC9E2D51, 15) * 0x1B873593) ^ state, 13) * 5 + 0xE6546B64


@triton.jit
def _roll(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (word << bits) | (word >> (32 - bits))
