"""Concurrent work that never outlives whoever started it."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


async def stop(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Cancel the tasks, and wait until they have cleaned up."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*work: Coroutine[Any, Any, _Result]) -> _Result:
    """Return or raise what the first to finish does, and stop the others. The earlier argument wins a tie."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await stop(tasks)


async def all_of(work: Iterable[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Return every result, or raise the first error and stop the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await stop(tasks)


async def detached(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Like `asyncio.to_thread`, for a download. If it is cancelled, the thread does not keep the process alive."""
    future: Future[_Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="infercore-download", daemon=True).start()
    return await asyncio.wrap_future(future)
