"""The checks that every engine passes, for pytest. Subclass `EngineConformance`, and give it one fixture."""

import pytest

pytest.register_assert_rewrite("infercore.testing.conformance")

from infercore.testing.conformance import EngineConformance  # noqa: E402

__all__ = ["EngineConformance"]
