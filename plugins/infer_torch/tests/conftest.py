import sys

import pytest
import torch


@pytest.fixture(scope="session")
def kernel_device(device):
    """Where the Triton kernels run: on the GPU with `--device cuda`, and otherwise in their interpreter."""
    if sys.platform != "linux" and device != "cuda":
        pytest.skip("Triton is published only for Linux.")
    return "cuda" if device == "cuda" else "cpu"


@pytest.fixture
def fused(kernel_device):
    """The Triton kernels. New tensors are made on their device."""
    from infercore_torch.kernels import fused

    torch.manual_seed(0)
    with torch.device(kernel_device):
        yield fused
