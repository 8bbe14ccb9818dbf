"""A step's samplers as one array of 32-bit words, for the device. Its size follows the ids that they name.

It begins with a header for each draw: its row of the logits, the vocabulary's size, the temperature, top-k, top-p,
the log of min-p, the seed's two halves, the choice, the position, and the word at which its steering begins.
A size of 0 draws nothing, a temperature of 0 is greedy, and a top-k or a steering of 0 is none.

A steering has the repetition penalty, three counts, and then what they count: the repeated ids, the mask's words, and
layers of biases. A layer is a count, as many ids, which differ, and their biases.
"""

import math
import struct
from collections.abc import Iterator, Sequence

import numpy as np

from infercore import SamplerSettings
from infercore.contract import Array
from infercore.sampling import NumpySampler, Steering

_HEADER, _STEERING = struct.Struct("<iififfQIIi"), struct.Struct("<fiii")
HEADER_WORDS = _HEADER.size // 4


def encode(draws: Sequence[tuple[int, NumpySampler]], count: int, width: int) -> Array:
    """Lay out draws from rows of `width` logits, with headers for `count`. No sampler may have a logit processor."""
    headers, steerings, end = [], [], count * HEADER_WORDS
    for row, sampler in draws:
        own, start = sampler.settings, 0
        if sampler.steering is not None:
            steerings.append(_encode_steering(sampler.steering))
            start, end = end, end + len(steerings[-1]) // 4
        size = own.vocab_size if own.vocab_size and own.vocab_size < width else width
        headers.append(
            _HEADER.pack(
                row,
                size,
                0 if own.is_greedy else own.temperature,
                own.top_k if 0 < own.top_k < size else 0,
                own.top_p,
                math.log(own.min_p) if own.min_p > 0 else -math.inf,
                own.seed,
                own.choice,
                sampler.position,
                start,
            )
        )
    padding = bytes((count - len(draws)) * _HEADER.size)
    return np.frombuffer(bytearray().join([*headers, padding, *steerings]), np.int32)


def decode(words: Array, count: int) -> Iterator[tuple[int, int, NumpySampler]]:
    """Yield the index, the row and the sampler of each draw that `encode` was given."""
    for index, header in enumerate(_HEADER.iter_unpack(words[: count * HEADER_WORDS].tobytes())):
        row, size, temperature, top_k, top_p, floor, seed, choice, position, start = header
        if size:
            limits = {"top_k": top_k, "top_p": top_p, "min_p": math.exp(floor), "vocab_size": size}
            settings = SamplerSettings(temperature=temperature, seed=seed, choice=choice, **limits)
            yield index, row, NumpySampler(settings, position, _decode_steering(words[start:]) if start else None)


def _encode_steering(steering: Steering) -> bytes:
    mask = steering.allowed.tobytes() + bytes(-len(steering.allowed) % 4) if len(steering.allowed) else b""
    layers = [
        b"".join((len(ids).to_bytes(4, "little"), _bytes(ids, "<u4"), _bytes(biases, "<f4")))
        for ids, biases in distinct_biases(steering)
    ]
    head = _STEERING.pack(steering.repetition_penalty, len(steering.repeated), len(mask) // 4, len(layers))
    return b"".join((head, _bytes(steering.repeated, "<u4"), mask, *layers))


def _decode_steering(words: Array) -> Steering:
    penalty, repeats, mask_words, layers = _STEERING.unpack(words[:4].tobytes())
    repeated, mask, rest = np.split(words[4:], [repeats, repeats + mask_words])
    biases = [np.empty((2, 0), np.int32)]
    for _ in range(layers):
        own, rest = np.split(rest[1:], [2 * rest[0]])
        biases.append(own.reshape(2, -1))
    ids, values = np.concatenate(biases, 1)
    return Steering(
        repeated=repeated,
        repetition_penalty=penalty,
        biased=ids,
        biases=values.view(np.float32),
        allowed=mask.view(np.uint8),
    )


def _bytes(array: Array, dtype: str) -> bytes:
    return array.astype(dtype, copy=False).tobytes()


def distinct_biases(steering: Steering) -> Iterator[tuple[Array, Array]]:
    """Yield ids that differ, with their biases. An id's biases are added one by one, so as to round as on the host."""
    ids, biases = steering.biased, steering.biases
    if len(ids) and len(ids) == len(steering.counts):
        yield ids, biases
        return
    while len(ids):
        first = np.unique(ids, return_index=True)[1]
        yield ids[first], biases[first]
        ids, biases = np.delete(ids, first), np.delete(biases, first)
