"""A process that holds one `Subject`, and runs its methods when asked."""

import asyncio
import faulthandler
import gc
import logging
import multiprocessing
import os
import traceback
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Concatenate, ParamSpec, TypeVar

from benchmarks.gpu_speed.subject import Subject
from infercore.cli.main import _OBJECTS_BETWEEN_COLLECTIONS
from infercore.server import access_log, serving

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_GRACE_S = 2


class WorkerError(Exception):
    """A call raised, or its process died or hung."""


class Worker:
    """A call that takes more than `timeout` seconds ends the process, once that has shown where its threads are."""

    def __init__(self, subject: Subject, timeout: float) -> None:
        self.timeout = timeout
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(subject, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def call(
        self,
        method: Callable[Concatenate[Subject, _Arguments], Awaitable[_Result]],
        *arguments: _Arguments.args,
        **named: _Arguments.kwargs,
    ) -> _Result:
        result: _Result
        try:
            self._pipe.send((method, arguments, named, self.timeout))
            if not self._pipe.poll(self.timeout + _GRACE_S):
                self.close()
                raise WorkerError(f"{method.__name__} took over {self.timeout:g} s, so its worker was ended.")
            result, error = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerError(f"Its worker has ended, with the status {self._process.exitcode}.") from None
        if error is not None:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        """Return once the process has gone, and its memory with it."""
        self._process.kill()
        self._process.join()


def _main(subject: Subject, pipe: Connection) -> None:
    faulthandler.enable()
    # As in `infercore serve`: its collector's threshold, its line for each request, and its event loop.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    access_log.logger.setLevel(logging.INFO)
    access_log.logger.addHandler(logging.FileHandler(os.devnull))
    serving.run(_answer(subject, pipe))


async def _answer(subject: Subject, pipe: Connection) -> None:
    while True:
        try:
            method, arguments, named, timeout = await asyncio.to_thread(pipe.recv)
        except (EOFError, OSError):  # the benchmark has gone
            os._exit(1)
        faulthandler.dump_traceback_later(timeout)
        try:
            pipe.send((await method(subject, *arguments, **named), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, f"{type(error).__name__}: {error}"))
        faulthandler.cancel_dump_traceback_later()
