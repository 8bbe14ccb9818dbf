import os

import pytest

from tests.support.checkpoints import write_checkpoint


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda", "mps"], help="for the torch engine's tests")
    parser.addoption("--faults", type=int, default=16, help="for the cluster's chaos test")
    parser.addoption("--chaos-seed", type=int, default=0)
    parser.addoption("--extremes", type=int, default=20, help="how many requests at the limits to send")
    parser.addoption("--extremes-seed", type=int, default=0)
    parser.addoption("--examples", type=int, default=15, help="for each route, in the test with Schemathesis")


def pytest_configure(config):
    # Tests run side by side, where a thread that spins while it waits takes a core from another test.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_NUM_THREADS="1")
    if config.getoption("device") != "cuda":  # before anything imports Triton, which reads this once
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def pytest_itemcollected(item):
    if item.name == "test_release_frees_memory":  # the conformance suite runs in projects that have no such marker
        item.add_marker("slow")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session", autouse=True)
def _isolated_settings(tmp_path_factory):
    """Keeps the developer's own settings and converted weights out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("INFERCORE_")]:
            patch.delenv(name)
        patch.setenv("INFERCORE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        yield


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Shared, so a test that changes a checkpoint writes its own."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny-llama"))
