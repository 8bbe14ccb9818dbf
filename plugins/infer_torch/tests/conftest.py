import sys

import pytest


@pytest.fixture(scope="session")
def kernel_device(device):
    """Where the Triton kernels run: on the GPU with `--device cuda`, and otherwise in their interpreter."""
    if sys.platform != "linux" and device != "cuda":
        pytest.skip("Triton is published only for Linux.")
    return "cuda" if device == "cuda" else "cpu"
