import sys

import pytest

from infercore.cluster.net.trust import VARIABLE, new_token
from tests.support.cluster import Cluster, complete_all
from tests.support.network import Network
from tests.support.processes import STATEFUL, serving


@pytest.fixture
def cluster():
    with Cluster() as processes:
        yield processes


@pytest.fixture
def network(monkeypatch):
    """With it, every process has the same token unless it is given another."""
    if sys.platform != "linux":
        pytest.skip("Only Linux has network namespaces.")
    monkeypatch.setenv(VARIABLE, new_token())
    with Network() as machines:
        yield machines


@pytest.fixture(scope="package")
def alone():
    """Gives the answers of the stateful dummy in one process."""
    with serving(*STATEFUL) as server:
        yield lambda bodies: complete_all(server, bodies)
