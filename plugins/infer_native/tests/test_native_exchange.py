"""How a group's partial sums are rounded on their way."""

import numpy as np
import pytest

from infercore.engine import cache_dir
from infercore_native.exchange import encoded_size
from infercore_native.libraries import choose_instructions, load_kernels


def carried(bits, row):
    kernels = load_kernels(choose_instructions("best", folder := cache_dir() / "native"), folder)
    encoded, total = np.full(encoded_size(bits, len(row)) + 8, 7, np.uint8), np.zeros(len(row) + 8, np.float32)
    kernels.encode_row(bits, len(row), row.ctypes.data, encoded.ctypes.data)
    kernels.add_row(bits, len(row), encoded.ctypes.data, total.ctypes.data)
    assert (encoded[-8:].tolist(), total[-8:].tolist()) == ([7] * 8, [0] * 8)
    return total[:-8]


@pytest.mark.parametrize("width", [1, 32, 100])
@pytest.mark.parametrize(("bits", "error"), [(32, 0), (16, 0.51 / 32767), (8, 0.51 / 127)])
def test_a_number_moves_by_half_a_step_of_its_own_block_at_most(bits, error, width):
    row = np.random.default_rng(0).normal(0, 1, width).astype(np.float32)
    row[:32] *= 1e6  # beyond float16, as Gemma's are
    largest = np.repeat(np.maximum.reduceat(np.abs(row), range(0, width, 32)), 32)[:width]
    assert (np.abs(carried(bits, row) - row) <= error * largest).all()


@pytest.mark.parametrize("bits", [16, 8])
def test_zeros_stay_zeros_and_a_number_that_is_not_finite_is_not_hidden(bits):
    row = np.zeros(96, np.float32)
    row[40], row[70] = np.nan, np.inf
    result = carried(bits, row)
    assert not result[:32].any()
    assert not np.isfinite(result[[40, 70]]).any()
