import pytest

from infercore.testing import EngineConformance
from tests.support.triton import Triton, export

pytestmark = pytest.mark.slow


class TestTriton(EngineConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def options(cls, checkpoint, tmp_path_factory):
        with Triton(export(tmp_path_factory.mktemp("models"), "--model", checkpoint)) as server:
            yield {"engine": "triton", "engine_options": {"url": server.url}}

    @pytest.fixture
    def snapshotting(self):
        pytest.skip("The server hosts the ONNX engine, whose cache needs no snapshots. test_protocol.py checks them.")
