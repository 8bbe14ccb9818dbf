"""The batch runner: it keeps the scheduler full from a file, and writes the results in the file's order."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from infercore.cli.batch import records
from infercore.cli.batch.lines import Line, identity, read_lines, translate
from infercore.cli.interrupts import interruptible, run_async
from infercore.cli.terminal import printable
from infercore.contract import ConfigError, OverloadedError, RequestError
from infercore.llm import AsyncLLM

logger = logging.getLogger(__name__)

_READ_AHEAD = 8  # times as many lines as run at once, so that one long answer does not leave the batch empty
_RETRY_S = 0.1
_INTERRUPTED = 130


def run_file(settings: dict[str, Any], defaults: dict[str, Any], source: Path, target: Path) -> int:
    """Return the exit status, which is 1 if any line was refused."""
    if not source.is_file():
        raise ConfigError(f"There is no file {source}.")
    if target.exists() and (not target.is_file() or target.samefile(source)):
        raise ConfigError("--output must be a regular file, and not the input.")
    llm, total, console = AsyncLLM(**settings), sum(1 for _ in read_lines(source)), Console(stderr=True)
    with target.open("a+b") as file, closing(read_lines(source)) as lines:
        digest = records.settings_digest(settings, defaults)
        done, refused = records.resume(file, target, read_lines(source), digest)
        if done:
            logger.info("%s has the first %d of %d results already.", target, done, total)
        progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
        bar = progress.add_task("Requests", total=total, completed=done, start=False)

        def write(line: Line, fields: dict[str, Any]) -> None:
            nonlocal refused
            file.write(records.record_of(line, digest, fields))
            file.flush()
            if "error" in fields:
                refused += 1
                console.out(printable(f"{source}, line {line.number}: {fields['error']['message']}"), highlight=False)

        async def work() -> None:
            with interruptible():
                await llm.start()
            async with llm:
                with progress:
                    progress.start_task(bar)
                    await _run(llm, defaults, islice(lines, done, None), write, lambda: progress.advance(bar))

        try:
            if done < total:
                run_async(work())
        except KeyboardInterrupt:
            logger.info("Stopped. The same command carries on from here.")
            return _INTERRUPTED
    logger.info("%s has %d answers, and %d lines that were refused.", target, total - refused, refused)
    return int(refused > 0)


async def _run(
    llm: AsyncLLM,
    defaults: dict[str, Any],
    lines: Iterator[Line],
    write: Callable[[Line, dict[str, Any]], None],
    advance: Callable[[], None],
) -> None:
    """An error that is not a line's own fault ends the run, so that the next one tries that line again."""
    slots = asyncio.Semaphore(llm.max_sequences)
    pending: deque[tuple[Line, asyncio.Task[dict[str, Any]]]] = deque()

    async def answer(line: Line) -> dict[str, Any]:
        async with slots:
            fields = await _answer(llm, defaults, line)
        advance()
        return fields

    async def write_oldest() -> None:
        line, task = pending[0]
        write(line, await task)
        pending.popleft()

    try:
        for line in lines:
            pending.append((line, asyncio.create_task(answer(line))))
            if len(pending) >= _READ_AHEAD * llm.max_sequences:
                await write_oldest()
        while pending:
            await write_oldest()
    finally:
        for _, task in pending:
            task.cancel()
        await asyncio.gather(*(task for _, task in pending), return_exceptions=True)


async def _answer(llm: AsyncLLM, defaults: dict[str, Any], line: Line) -> dict[str, Any]:
    known: dict[str, Any] = {}
    try:
        known = identity(fields := line.fields())
        prompt, params = translate(fields, defaults)
        while True:
            try:
                (result,) = await (await llm.submit([prompt], params)).results()
                return known | await records.result_fields(result, params, llm.tokenizer)
            except OverloadedError:  # other lines have asked for many answers each
                await asyncio.sleep(_RETRY_S)
    except RequestError as error:
        return known | records.failure_fields(error)
