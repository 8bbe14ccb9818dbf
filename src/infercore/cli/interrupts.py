"""Ctrl-C while a model loads, or while an event loop runs."""

import asyncio
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def interruptible() -> Iterator[None]:
    """A loading thread cannot be interrupted, and leaves no file half written. So Ctrl-C ends the process at once."""
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def run_async(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, where Ctrl-C cancels `main`. Python 3.10 alone would raise it in whichever task was running."""
    if sys.version_info >= (3, 11) or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return asyncio.run(main)

    async def cancellable() -> T:
        task = asyncio.create_task(main)

        def cancel(*_: object) -> None:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait
            task.get_loop().call_soon_threadsafe(task.cancel)

        signal.signal(signal.SIGINT, cancel)
        try:
            return await task
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    try:
        return asyncio.run(cancellable())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
