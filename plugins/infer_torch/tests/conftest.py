import sys

import pytest
import torch


def pytest_generate_tests(metafunc):
    if {"fused", "dtype"} <= set(metafunc.fixturenames):  # the interpreter has no bfloat16
        on_gpu = metafunc.config.getoption("device") == "cuda"
        metafunc.parametrize("dtype", [torch.float32, torch.float16, *[torch.bfloat16] * on_gpu], ids=str)


@pytest.fixture(scope="session")
def kernel_device(device):
    """Where the Triton kernels run: on the GPU with `--device cuda`, and otherwise in their interpreter."""
    if sys.platform != "linux" and device != "cuda":
        pytest.skip("Triton is published only for Linux.")
    return "cuda" if device == "cuda" else "cpu"


@pytest.fixture
def fused(kernel_device):
    """The Triton kernels. New tensors are made on their device."""
    from infercore_torch.kernels.fused import Fused
    from infercore_torch.kernels.tuning import Chip

    torch.manual_seed(0)
    with torch.device(kernel_device):
        yield Fused(Chip.of(torch.device(kernel_device), is_experimental=True))
