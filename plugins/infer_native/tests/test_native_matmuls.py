"""The engine's own 8, 6 and 4 bits, a matrix at a time."""

from dataclasses import replace

import numpy as np
import pytest

from infercore.models import Checkpoint
from infercore_native.importance import input_importance
from plugins.infer_native.tests.calls import multiplied, packed, usable

COLUMNS = 330  # more than a stretch, and no whole groups
COUNTS = (*range(1, 18), 200)  # each kernel, with each number of positions that is left over
ERRORS = {8: 0.0065, 6: 0.024, 4: 0.088}  # of normal weights, over their deviation


def awkward_weights():
    """The first rows would fill a narrow sum fastest."""
    weights = np.random.default_rng(0).normal(size=(64, COLUMNS))
    weights[:6] = [[1], [-1], [1e-7], [1e4], [0], [1]]
    weights[5, ::2], weights[6], weights[7, ::64] = -1, np.arange(COLUMNS) % 4 < 2, 1000
    return weights


def awkward_inputs(count):
    x = np.vstack([np.sign(awkward_weights()[[0, 1, 5, 6, 8]]), np.random.default_rng(1).normal(size=(200, COLUMNS))])
    return x[:count]


@pytest.mark.parametrize("bits", ERRORS)
def test_weights_are_rounded_closely_and_no_sum_overflows(instructions, bits):
    weights, x = awkward_weights(), awkward_inputs(12)
    matrix = packed(instructions, bits, weights)
    held = multiplied(instructions, *matrix, np.eye(COLUMNS)).T
    assert (held - weights)[8:].std() < ERRORS[bits]
    np.testing.assert_allclose(held[[0, 1, 3, 4, 6]], weights[[0, 1, 3, 4, 6]], rtol=0.002, atol=1e-9)
    step = np.abs(x).max(1, keepdims=True) / 56  # the coarsest that inputs get, when all are as large
    assert (np.abs(multiplied(instructions, *matrix, x) - x @ held.T) <= step / 2 * np.abs(held).sum(1)).all()


@pytest.mark.parametrize(("bits", "version"), [(8, 2), (6, 2), (4, 2), (4, 1)])
def test_every_count_of_positions_gives_the_same_bits_and_every_instruction_set_the_same_values(
    instructions, bits, version
):
    entry, room = packed(usable()[-1], bits, awkward_weights())
    np.testing.assert_array_equal(packed(instructions, bits, awkward_weights())[1], room)
    entry, x = replace(entry, version=version), awkward_inputs(COUNTS[-1])
    alone = np.vstack([multiplied(instructions, entry, room, x[[row]]) for row in range(len(x))])
    for count in COUNTS:
        np.testing.assert_array_equal(multiplied(instructions, entry, room, x[:count]), alone[:count])
    assert_close(alone, multiplied(usable()[-1], entry, room, x))


def assert_close(products, expected):
    """Only last bits may differ. An output's size is taken over many positions, since at one its terms may cancel."""
    assert (np.abs(products - expected) <= 1e-5 * np.abs(expected).max(0)).all()


def test_the_weights_that_read_a_neuron_with_one_huge_weight_are_rounded_best():
    weights = np.random.default_rng(0).normal(size=(256, 128))
    weights[3, 7] = 40
    importances = input_importance("mlp_out", None, weights, None), 1
    spared, plain = (
        multiplied("best", *packed("best", 4, weights, each), np.eye(128)) - weights.T for each in importances
    )
    assert spared[7].std() < plain[7].std() / 2
    assert np.median(np.abs(spared)) < 1.2 * np.median(np.abs(plain))


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_importance_is_finite_whatever_the_weights(tiny_llama, value):
    layer, weights = Checkpoint(str(tiny_llama)).spec.layers[0], np.full((64, 32), value, np.float32)
    for name in ("qkv", "mlp_in", "mlp_out", "head"):
        importance = input_importance(name, layer, weights, weights[0])
        assert (np.isfinite(importance) & (importance > 0)).all()
