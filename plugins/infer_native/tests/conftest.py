import pytest

from plugins.infer_native.tests.calls import usable


@pytest.fixture(params=usable())
def instructions(request):
    """Each set that this CPU has. test_native_arm.py emulates Arm's."""
    return request.param
