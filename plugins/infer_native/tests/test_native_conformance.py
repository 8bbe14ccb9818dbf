import pytest

from infercore.testing import EngineConformance


class TestNative(EngineConformance):
    @pytest.fixture
    def options(self):
        return {"engine": "native"}
