"""Loads as many models at once as the device holds, and then times each while the others are idle."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.gpu_speed.rows import Model, Row
from benchmarks.gpu_speed.subject import Subject
from benchmarks.gpu_speed.table import Table
from benchmarks.gpu_speed.timer import Timer, Timing
from benchmarks.gpu_speed.worker import Worker
from infercore.engine.machine import default_threads

_Result = TypeVar("_Result")
_UNCOUNTED_BYTES = 10**9  # what a process takes on a GPU beyond its budget: kernels, graphs and cuBLAS
_HOST_THREADS = 4  # a GPU's workers load together, and need the host's cores for little else


class Session:
    """`folders` has each shape's, and `settings` are arguments of `AsyncLLM`. No failure stops the other rows."""

    def __init__(
        self, folders: Mapping[str, str], settings: Mapping[str, Any], runs: int, timeout: float, profile: Path | None
    ) -> None:
        self._folders, self._runs, self._timeout, self._profile = folders, runs, timeout, profile
        self._is_on_host = settings["device"] == "cpu"
        self._settings = {**settings, "threads": None if self._is_on_host else min(default_threads(), _HOST_THREADS)}
        self._workers: dict[Model, Worker] = {}
        self._rows: dict[Model, list[Row]] = {}
        self._errors: dict[object, str] = {}
        self._started = time.perf_counter()

    def run(self, rows: list[Row], every_row: list[Row], most_bytes: int | None) -> bool:
        """Time `rows`, on models whose limits suit `every_row`. Return whether nothing failed."""
        for row in rows:
            self._rows.setdefault(row.model, []).append(row)
        if self._profile:
            self._profile.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            for model in self._rows:
                settings = {**self._settings, "model": self._folders[model.shape], "quantize": model.quantize}
                subject = Subject(settings, [row for row in every_row if row.model == model])
                self._workers[model] = stack.enter_context(closing(Worker(subject, self._timeout)))
            budgets = self._at_once(self._rows, self._memory_for)
            if not budgets:
                return False
            # By now each process has its context on the device, so the free memory is what models may take.
            device = self._workers[next(iter(budgets))].call(Subject.device)
            free, table = min(device.free_bytes, most_bytes or device.free_bytes), Table(device)
            needs = {model: each + _UNCOUNTED_BYTES * (not self._is_on_host) for model, each in budgets.items()}
            self._say(f"{free / 1e9:.1f} GB are free.")
            for number, group in enumerate(_groups(needs, free) or [[]]):
                self._say("Loading " + ", ".join(f"{each.name} ({needs[each] / 1e9:.1f} GB)" for each in group))
                timers = self._at_once(group, lambda each: self._load(each, budgets[each]))
                if not number:
                    table.begin()
                self._time_group(group, timers, table)
        for row in rows:
            if row.model not in needs:
                table.omit(row, "FAILED", self._errors[row.model])
            elif needs[row.model] > free:
                table.omit(row, "not run", f"it needs {needs[row.model] / 1e9:.1f} GB, and {free / 1e9:.1f} are free")
        self._say("Done.")
        return not self._errors

    def _memory_for(self, model: Model) -> int:
        return self._workers[model].call(Subject.memory_for, self._rows[model])

    def _load(self, model: Model, memory: int) -> Timer:
        worker = self._workers[model]
        with tempfile.TemporaryDirectory() as scratch:
            timer = Timer(worker, *worker.call(Subject.load, memory, Path(scratch)))
        self._say(f"{model.name} is loaded.")
        worker.timeout = self._timeout / 2
        for row in self._rows[model]:
            with self._surviving(row, f"The warm-up of {row}"):
                timer.warm_up(row)
        worker.timeout = self._timeout / 4
        self._say(f"{model.name} is warm.")
        return timer

    def _time_group(self, group: list[Model], timers: Mapping[Model, Timer], table: Table) -> None:
        timings: dict[Row, Timing] = {}
        for row in (row for model in group for row in self._rows[model]):
            if row.model in timers:
                with self._surviving(row, str(row)):
                    timings[row] = timers[row.model].time(row, self._runs)
            if row in timings:
                table.add(row, timings[row])
            else:
                table.omit(row, "FAILED", self._errors.get(row) or self._errors[row.model])
        self._say("Timed.")
        # Only now, since a process that has been profiled launches its kernels more slowly.
        for row, timing in timings.items() if self._profile else ():
            with self._surviving(row, f"The profile of {row}"):
                self._write_profile(row, timing, timers[row.model].profile(row))
        for model in group:
            self._workers[model].close()

    def _write_profile(self, row: Row, timing: Timing, kernels: str) -> None:
        assert self._profile
        loop, engine = (timing.counts[each] / timing.counts["generated_tokens"] for each in ("loop_us", "engine_us"))
        host = (
            f"CPU µs a token in the timed runs: event loop {loop:.1f}, engine thread {engine:.1f} (with any spinning)."
        )
        with (self._profile / "profile.txt").open("a", encoding="utf-8") as file:
            print(f"## {row}", host, kernels, sep="\n", end="\n\n", file=file)

    def _at_once(self, models: Iterable[Model], work: Callable[[Model], _Result]) -> dict[Model, _Result]:
        """Return the result for each model that did not fail. The others' workers are ended."""

        def attempt(model: Model) -> _Result | None:
            with self._surviving(model, model.name):
                return work(model)
            self._workers[model].close()
            return None

        pool = ThreadPoolExecutor(len(self._workers))
        pending = {model: pool.submit(attempt, model) for model in models}
        pool.shutdown(wait=False)  # or an interrupt would wait for the loads
        return {model: result for model, each in pending.items() if (result := each.result()) is not None}

    @contextmanager
    def _surviving(self, key: object, name: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:  # the HTTP clients exit on a bad answer
            self._errors[key] = str(error) or repr(error)
            self._say(f"{name} failed. {self._errors[key]}")

    def _say(self, text: str) -> None:
        sys.stderr.write(f"[{time.perf_counter() - self._started:.0f} s] {text}\n")


def _groups(needs: Mapping[Model, int], free: int) -> list[list[Model]]:
    """Put each model in the first group that has room for it. One that does not fit alone is in none."""
    groups: list[list[Model]] = []
    for model, need in needs.items():
        if room := [group for group in groups if need + sum(needs[each] for each in group) <= free]:
            room[0].append(model)
        elif need <= free:
            groups.append([model])
    return groups
