import pytest

from infercore.testing import EngineConformance


class TestNumpy(EngineConformance):
    @pytest.fixture
    def options(self):
        return {"engine": "numpy"}
