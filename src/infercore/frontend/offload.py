"""Keeps long work from holding the event loop: on a thread, or in slices between which the loop turns."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TypeVar

_Item = TypeVar("_Item")

_SLICE_S = 0.005
# Work on so few values takes milliseconds, and should not wait behind large requests.
_LIGHT_VALUES, _CHARACTERS_PER_VALUE = 2048, 64


class Lane:
    """Heavy work goes through `width` pieces at a time, in order, which bounds the memory that it takes.

    If its caller is cancelled, a piece that has not begun is dropped. One that has begun keeps its place until it ends.
    """

    def __init__(self, width: int = 1) -> None:
        self._places = asyncio.Semaphore(width)

    async def run(self, work: Callable[..., _Item], *arguments: object) -> _Item:
        """Call `work`: at once if its arguments are small, and otherwise on a thread."""
        if is_light(arguments):
            return work(*arguments)
        return await self.take(partial(asyncio.to_thread, work, *arguments))

    async def take(self, start: Callable[[], Awaitable[_Item]]) -> _Item:
        """Wait for a place, and hold it for what `start` begins."""

        def leave(done: "asyncio.Future[_Item]") -> None:
            self._places.release()
            if not done.cancelled():
                done.exception()  # which nobody may be waiting for

        await self._places.acquire()
        (work := asyncio.ensure_future(start())).add_done_callback(leave)
        try:
            return await asyncio.shield(work)
        finally:
            del work  # or an error and this frame would hold each other, and the arguments, until a collection


def is_light(value: object) -> bool:
    """Whether data holds few values and little text, through its containers and attributes. It stops at the limit."""
    pending, left = [value], _LIGHT_VALUES
    while pending:
        if isinstance(item := pending.pop(), int | float | None):
            continue
        members: Collection[object] = ()
        if isinstance(item, str | bytes | bytearray):
            left -= len(item) // _CHARACTERS_PER_VALUE
        elif isinstance(item, list | tuple):
            members = item
        elif isinstance(item, Mapping):
            members = item.values()
        elif hasattr(item, "__dict__"):
            members = *vars(item).values(), getattr(item, "model_extra", None)
        if (left := left - len(members)) < 0:
            return False
        pending += members
    return True


async def paced(items: Iterable[_Item]) -> AsyncIterator[_Item]:
    """Let the event loop turn every few milliseconds, so that a long list holds up no stream."""
    due = time.perf_counter() + _SLICE_S
    for item in items:
        yield item
        if time.perf_counter() > due:
            await asyncio.sleep(0)
            due = time.perf_counter() + _SLICE_S
