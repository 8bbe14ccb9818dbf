import asyncio
import signal

import pytest

from infercore.cli.interrupts import run_async


def test_ctrl_c_cancels_the_command_and_spares_the_task_that_was_running():
    happened = []

    async def step():
        signal.raise_signal(signal.SIGINT)
        happened.append("the step finished")

    async def command():
        try:
            await asyncio.gather(step(), asyncio.Event().wait())
        except asyncio.CancelledError:
            happened.append("the command was cancelled")
            raise

    with pytest.raises(KeyboardInterrupt):
        run_async(command())
    assert happened == ["the step finished", "the command was cancelled"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
