"""The queue between the scheduler and the reader of one request."""

import asyncio
import time
from collections import deque

from infercore.runtime.sequence import Progress


class Inbox:
    """Each answer's progress with its time of arrival, for one reader. It costs a fraction of an `asyncio.Queue`.

    It is unbounded, but a sequence puts in no more than a context of tokens, however slow its reader is.
    """

    def __init__(self) -> None:
        self.items: deque[tuple[int, Progress, float]] = deque()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._spans: dict[int, range] = {}
        self._early: dict[int, list[Progress]] = {}

    def order(self, span: range) -> None:
        """Hold back a prompt's other answers until its first has begun, since only that one scores the prompt."""
        self._spans[span.start] = span[1:]
        self._early |= {index: [] for index in span[1:]}

    def put(self, index: int, progress: Progress) -> None:
        if index in self._early and progress.error is None:
            self._early[index].append(progress)
            return
        self.items.append((index, progress, now := time.perf_counter()))
        if index in self._spans and (progress.output.tokens or progress.finish_reason):
            self.items += [(other, each, now) for other in self._spans.pop(index) for each in self._early.pop(other)]
        if (waiter := self._waiter) is not None and not waiter.done():
            waiter.set_result(None)

    def arrival(self) -> "asyncio.Future[None]":
        self._waiter = waiter = self._loop.create_future()
        return waiter
