import pytest

from infercore.testing import EngineConformance


class TestDummy(EngineConformance):
    @pytest.fixture
    def options(self):
        return {"engine": "dummy", "model": "dummy-stateful"}


class TestRecurrentDummy(EngineConformance):
    @pytest.fixture
    def options(self):
        return {"engine": "dummy", "model": "dummy-recurrent"}
