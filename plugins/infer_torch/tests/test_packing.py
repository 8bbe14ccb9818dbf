import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

from infercore.models import quantize
from infercore_torch.arena import Arena
from infercore_torch.fbgemm import Bags
from infercore_torch.matmul import dense_matmul, packed_matmul, unpadded
from infercore_torch.packing import pack, place
from tests.support.tensors import unpacked

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
CPU = torch.device("cpu")


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def relative_error(actual, expected):
    return float((actual.float().cpu() - expected.cpu()).norm() / expected.norm())


@pytest.mark.parametrize("stored", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_any_stored_type_and_order_is_placed_exactly(device, stored):
    matrix = normal(700, 500).astype(stored).T
    placed = place(matrix, torch.float32, Arena(torch.device(device)))
    assert placed.is_contiguous()
    np.testing.assert_array_equal(placed.cpu(), matrix.astype(np.float32))


@pytest.mark.parametrize(("bits", "group"), [(8, 512), (4, 64)])
def test_packing_loses_no_more_than_rounding_must_whatever_each_rows_size(device, bits, group):
    groups = normal(600, 512).reshape(-1, group)
    steps = np.abs(groups).max(1) / 127 if bits == 8 else np.ptp(groups, axis=1) / 15
    bound = 1.01 * np.sqrt(np.mean(steps**2) / 12)
    sizes = np.logspace(-4, 2, 600, dtype=np.float32)[:, None]
    matrix = pack(normal(600, 512) * sizes, bits, torch.bfloat16, Arena(torch.device(device)))
    assert matrix.codes.nbytes == 608 * 512 * bits // 8
    assert relative_error(unpacked(matrix)[:600].cpu() / torch.tensor(sizes), torch.tensor(normal(600, 512))) < bound


def test_four_bit_codes_are_the_cores():
    expected = quantize(normal(64, 256), 4, 64).codes.reshape(64, -1)
    codes = pack(normal(64, 256), 4, torch.float32, Arena(CPU)).codes.numpy()
    np.testing.assert_array_equal(codes << 4 | codes >> 4, expected)


@pytest.mark.parametrize("bits", [8, 4])
def test_constant_and_zero_rows_survive(bits):
    rows = np.array([[0], [0.5], [-3]], np.float32).repeat(64, 1)
    torch.testing.assert_close(unpacked(pack(rows, bits, torch.float32, Arena(CPU)))[:3], torch.tensor(rows))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("rows", "shape"), [(1, (64, 128)), (13, (1125, 100))])
def test_torchs_packed_kernels_read_the_format(device, dtype, bits, rows, shape):
    device = torch.device("mps") if device == "mps" else CPU  # CUDA has its own
    matrix = pack(normal(*shape), bits, dtype, Arena(device))
    x, bias = torch.randn(rows, shape[1]).to(device, dtype), (10 * torch.randn(shape[0])).to(device, dtype)
    expected = functional.linear(x.float(), unpacked(matrix)[: shape[0], : shape[1]], bias.float())
    actual = unpadded(packed_matmul(matrix), matrix, shape, bias)(x)
    assert actual.dtype == dtype
    assert relative_error(actual, expected) < max(2 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_dense_matmul_keeps_its_type(dtype, rows):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((rows, 64), (1100, 64), (1100,)))
    actual = dense_matmul(weight, bias)(x)
    assert actual.dtype == dtype
    assert relative_error(actual, functional.linear(x.float(), weight.float(), bias.float())) < torch.finfo(dtype).eps


@pytest.mark.parametrize("rows", [1, 2, 19, 70])
@pytest.mark.parametrize("shape", [(96, 64), (1000, 50), (30, 7)])
def test_bags_multiply_by_the_rows_that_they_look_up(rows, shape):
    matrix = normal(*shape) * np.logspace(-2, 2, shape[1], dtype=np.float32)  # each input has its own scale
    bags = Bags.of(matrix, Arena(CPU))
    held = bags.look_up(torch.arange(shape[0]))
    assert ((held - torch.tensor(matrix)).abs() <= torch.tensor(matrix).abs().amax(0) / 254).all()
    x, bias = torch.randn(rows, shape[1]), 100 * torch.randn(shape[0])
    assert relative_error(bags.multiply(bias, x), functional.linear(x, held, bias)) < 1e-5
