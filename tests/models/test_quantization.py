import numpy as np
import pytest

from infercore.models import quantize


def unpack(values):
    return np.stack([values & 15, values >> 4], axis=-1).reshape(*values.shape[:-1], -1)


def restored(matrix, bits, block_size):
    quantized = quantize(matrix, bits, block_size)
    if bits == 8:
        levels = quantized.codes - 128.0
    else:
        levels = unpack(quantized.codes) - unpack(quantized.zero_points)[:, : quantized.scales.shape[1], None] * 1.0
    return (levels * quantized.scales[..., None]).reshape(len(matrix), -1)[:, : matrix.shape[1]]


@pytest.mark.parametrize(("bits", "block_size", "error"), [(8, 32, 0.006), (4, 64, 0.09)])
@pytest.mark.parametrize("columns", [64, 150, 192])
def test_the_error_is_that_of_the_grid(bits, block_size, error, columns):
    matrix = np.random.default_rng(0).normal(size=(1500, columns)).astype(np.float32)
    assert np.std(restored(matrix, bits, block_size) - matrix) < error


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("value", [0.0, 3.0, -3.0])
def test_a_constant_block_is_exact(bits, value):
    assert restored(np.full((2, 32), value, np.float32), bits, 32) == pytest.approx(value)
