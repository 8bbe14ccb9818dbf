import struct

import mmh3
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from infercore.sampling.noise import gumbel_noise, hash_tokens

WORDS = st.integers(0, 2**32 - 1)

# seed, choice, position, token, hash, noise: what a sampler on any other device must reproduce.
VECTORS = [
    (0, 0, 0, 0, 0xEE9D294A, 2.654548),
    (42, 0, 7, 1000, 0x2C6F97FD, -0.560261),
    (42, 1, 7, 1000, 0xE3FB098A, 2.154882),
    (2**64 - 1, 3, 8191, 49151, 0x21C96EAB, -0.705622),
]


@given(st.integers(0, 2**64 - 1), WORDS, WORDS, WORDS)
def test_the_hash_is_murmur3(seed, choice, position, token):
    expected = mmh3.hash(struct.pack("<QIII", seed, choice, position, token), signed=False)
    assert hash_tokens(seed, choice, position, np.array([token], np.int64))[0] == expected


@pytest.mark.parametrize(("seed", "choice", "position", "token", "hashed", "noise"), VECTORS)
def test_the_vectors_hold(seed, choice, position, token, hashed, noise):
    assert hash_tokens(seed, choice, position, np.array([token]))[0] == hashed
    assert gumbel_noise(seed, choice, position, np.array([token]))[0] == pytest.approx(noise, abs=1e-5)


def test_the_noise_is_standard_gumbel():
    noise = gumbel_noise(1, 0, 0, np.arange(1_000_000))
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.005)
    assert noise.std() == pytest.approx(np.pi / 6**0.5, abs=0.005)
