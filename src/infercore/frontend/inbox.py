"""The queue between the scheduler and the reader of one request, and when that reader is woken."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from infercore.contract import RowOutput
from infercore.runtime.sequence import Progress

INTERVAL_S = 0.02

_Waiter: TypeAlias = "asyncio.Future[None]"
_Item: TypeAlias = tuple[int, Progress, float]
_Urgency: TypeAlias = Callable[[tuple[int, ...]], bool]


class Pacer:
    """Wakes readers together, at most once an interval. Waking one and writing to its socket cost more than a token.

    Steps that take longer than the interval lose no time to it.
    """

    def __init__(self) -> None:
        self._waiters: list[_Waiter] = []
        self._due = -math.inf

    def wake_soon(self, waiter: _Waiter) -> None:
        if not self._waiters:
            waiter.get_loop().call_later(max(self._due - time.perf_counter(), 0), self._wake_all)
        self._waiters.append(waiter)

    def _wake_all(self) -> None:
        waiters, self._waiters, self._due = self._waiters, [], time.perf_counter() + INTERVAL_S
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


class Inbox:
    """Each answer's progress with its time of arrival, for one reader. It costs a fraction of an `asyncio.Queue`.

    It is unbounded, but a sequence puts in no more than a context of tokens, however slow its reader is.
    """

    def __init__(self, pacer: Pacer) -> None:
        self._items: deque[_Item] = deque()
        self._run: list[int] | None = None  # the tokens that a paced reader is sleeping through, in place of any items
        self._is_paced, self._run_time = False, 0.0
        self._is_urgent: _Urgency | None = None
        self._pacer, self._loop = pacer, asyncio.get_running_loop()
        self._waiter: _Waiter = self._loop.create_future()
        self._spans: dict[int, range] = {}
        self._early: dict[int, list[Progress]] = {}

    def __len__(self) -> int:
        return 1 if self._run else len(self._items)

    def order(self, span: range) -> None:
        """Hold back a prompt's other answers until its first has begun, since only that one scores the prompt."""
        self._spans[span.start] = span[1:]
        self._early |= {index: [] for index in span[1:]}

    def put(self, index: int, progress: Progress) -> None:
        if self._is_paced:
            tokens = progress.output.tokens
            if tokens and progress.finish_reason is None and not (self._is_urgent and self._is_urgent(tokens)):
                if not (self._run or self._items):
                    self._pacer.wake_soon(self._waiter)
                if self._run is None:
                    self._items.append((index, progress, time.perf_counter()))
                else:
                    self._run += tokens
                    self._run_time = time.perf_counter()
                return
            if self._run:
                self._items.append(self.take())
            self._run = None
        if index in self._early and progress.error is None:
            self._early[index].append(progress)
            return
        self._items.append((index, progress, now := time.perf_counter()))
        if index in self._spans and (progress.output.tokens or progress.finish_reason):
            self._items += [(other, each, now) for other in self._spans.pop(index) for each in self._early.pop(other)]
        if not self._waiter.done():
            self._waiter.set_result(None)

    def take(self) -> _Item:
        if run := self._run:
            self._run = None
            return 0, Progress(RowOutput(tuple(run))), self._run_time
        return self._items.popleft()

    def clear(self) -> None:
        self._items.clear()
        self._run = None

    def arrival(self) -> _Waiter:
        """Wait while it is empty."""
        self._waiter, self._is_paced, self._run = self._loop.create_future(), False, None
        return self._waiter

    def paced_arrival(self, is_urgent: _Urgency | None, *, joins: bool) -> _Waiter:
        """The same for one answer, whose tokens wait for the pacer unless they are urgent, and may be joined."""
        self._waiter, self._is_paced, self._run = self._loop.create_future(), True, [] if joins else None
        self._is_urgent = is_urgent
        return self._waiter
