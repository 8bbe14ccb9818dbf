import pytest

from infercore.testing import EngineConformance


class TestOnnx(EngineConformance):
    @pytest.fixture
    def options(self):
        return {"engine": "onnx"}
