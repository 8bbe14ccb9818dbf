import pytest

from tests.support.browser import chromium, visiting
from tests.support.processes import STATEFUL, serving


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def endless():
    """It writes letters and spaces, 50 a second."""
    with serving(*STATEFUL, "--engine-option", "delay=0.0025") as server:
        yield server


@pytest.fixture
def page(browser, endless):
    with visiting(browser, endless) as opened:
        yield opened
