import signal

import pytest


@pytest.fixture(autouse=True)
def interrupts():
    """A shell starts background jobs with SIGINT ignored, and a command would inherit that from the tests."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
