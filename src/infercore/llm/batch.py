"""Any number of prompts in one call, fed to the queue no faster than they are answered."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from copy import copy
from numbers import Integral
from typing import Any

from infercore.contract import EngineError, InfercoreError, RequestError, SamplingParams
from infercore.frontend.generation import Generation
from infercore.frontend.input_processor import Request
from infercore.frontend.results import Result
from infercore.llm.loaded import LoadedModel


def listed(prompts: Any) -> list[Any]:
    """Tell one prompt from an iterable of them."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


class Batch:
    """With `keeps_going`, a prompt's own error takes the place of its result. Otherwise the first one is raised."""

    def __init__(self, count: int, *, keeps_going: bool, on_done: Callable[[], None]) -> None:
        self._count, self._keeps_going, self._on_done = count, keeps_going, on_done
        self._requests: dict[int, Request] = {}
        self._results: dict[int, Result | InfercoreError] = {}

    async def check(self, model: LoadedModel, pairs: Iterator[tuple[Any, SamplingParams]]) -> None:
        """Encode every prompt, so that a bad one shows before any work is done."""
        model.require("generate")
        while len(self._requests) + len(self._results) < self._count:
            try:
                async with aclosing(model.process(pairs)) as requests:
                    async for request in requests:
                        self._requests[len(self._requests) + len(self._results)] = request
            except RequestError as error:
                self._fail(len(self._requests) + len(self._results), error)

    async def run(self, queue: Callable[[list[Request]], Generation], places: int) -> list[Any]:
        """Return what became of each prompt, in order. No more than `places` answers are queued at once."""
        pending = iter(self._requests.items())

        async def work() -> None:
            for index, request in pending:
                try:
                    (self._results[index],) = await queue([request]).results()
                except (RequestError, EngineError) as error:
                    self._fail(index, error)
                else:
                    self._on_done()

        widest = max((max(each.params.n, each.params.beam_width) for each in self._requests.values()), default=1)
        workers = [asyncio.create_task(work()) for _ in range(min(max(places // widest, 1), len(self._requests)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [self._results[index] for index in range(self._count)]

    def _fail(self, index: int, error: InfercoreError) -> None:
        own = copy(error)  # one step's error may be that of several prompts
        own.index = index if self._count > 1 else None
        if not self._keeps_going:
            raise own.with_traceback(error.__traceback__) from error.__cause__
        self._results[index] = own
        self._on_done()


@contextmanager
def progress_bar(total: int, is_wanted: bool | None) -> Iterator[Callable[[], None]]:
    """Yield what counts one prompt. By default there is a bar only for several, and only on a terminal."""
    if not (total > 1 and sys.stderr is not None and sys.stderr.isatty() if is_wanted is None else is_wanted):
        yield lambda: None
        return
    from rich import console, progress  # it is slow to import

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress("Prompts", *columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda: bar.advance(task)
