import pytest

from infercore.testing import EngineConformance


class TestTorch(EngineConformance):
    @pytest.fixture
    def options(self, device):
        return {"engine": "torch", "device": device}
