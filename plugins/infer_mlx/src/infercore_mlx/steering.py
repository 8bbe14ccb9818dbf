"""Penalties, biases and masks on the device, with the results of `Steering.apply`. The host only lists the ids."""

import math
from collections.abc import Mapping

import mlx.core as mx
import numpy as np

from infercore.contract import Array
from infercore.sampling import Steering


def steer(logits: mx.array, steerings: Mapping[int, Steering]) -> mx.array:
    """Take float32 `[N, V]`, and the steering of some rows by their indexes. Logit processors are left out."""
    size, each = logits.shape[1], list(steerings.values())
    offsets, flat = np.array(list(steerings), np.int64) * size, logits.reshape(-1)
    if len(places := _places(offsets, [steering.repeated for steering in each])):
        penalties = np.array([steering.repetition_penalty for steering in each], np.float32)
        index, penalty = mx.array(places), mx.array(penalties.repeat([len(steering.repeated) for steering in each]))
        seen = flat[index]
        flat[index] = mx.where(seen > 0, seen / penalty, seen * penalty)
    places = _places(offsets, [steering.biased for steering in each])
    biases = np.concatenate([steering.biases for steering in each]).astype(np.float32)
    while len(places):  # an id's biases are added one after another, so that they round as on the host
        distinct, first = np.unique(places, return_index=True)
        index = mx.array(distinct)
        flat[index] = flat[index] + mx.array(biases[first])
        places, biases = np.delete(places, first), np.delete(biases, first)
    steered = flat.reshape(logits.shape)
    if masks := {row: steering.allowed for row, steering in steerings.items() if len(steering.allowed)}:
        index = mx.array(list(masks))
        steered[index] = mx.where(_unpacked(list(masks.values()), size), steered[index], -math.inf)
    return steered


def _places(offsets: Array, ids: list[Array]) -> Array:
    """Where each row's ids are in the flat logits."""
    places: Array = offsets.repeat([len(own) for own in ids]) + np.concatenate(ids).astype(np.int64)
    return places


def _unpacked(masks: list[Array], size: int) -> mx.array:
    """The masks go to the device as bits. Ids beyond a mask's end are not allowed."""
    packed = np.zeros((len(masks), -(-size // 8)), np.uint8)
    for row, mask in zip(packed, masks, strict=True):
        row[: len(mask)] = mask[: len(row)]
    bits = (mx.array(packed)[:, :, None] >> mx.arange(8, dtype=mx.uint8)) & 1
    return bits.reshape(len(masks), -1)[:, :size].astype(mx.bool_)
