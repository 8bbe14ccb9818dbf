import pytest

from infercore.testing import EngineConformance


class TestMlx(EngineConformance):
    @pytest.fixture
    def options(self):
        return {"engine": "mlx"}
