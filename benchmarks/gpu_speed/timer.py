"""Times a loaded worker's rows. This process is the client of its HTTP server."""

import asyncio
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import httpx

from benchmarks.gpu_speed.rows import Row
from benchmarks.gpu_speed.subject import Subject
from benchmarks.gpu_speed.worker import Worker
from benchmarks.host import fetch
from benchmarks.servers import stream
from infercore.bench.workload import _Prompts

_WARM_UP_TOKENS, _PROFILED_TOKENS = 16, 32
_PATIENCE_S = 25  # a row that has taken this long gets no further run
_MOST, _FEW = 0.8, 0.05  # of an answer's tokens


@dataclass
class Timing:
    """`counts` is what the runs added to `Subject.counts`. A run that did not do the row's work `is_void`."""

    values: list[float] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    is_void: bool = False


class Timer:
    def __init__(self, worker: Worker, port: int, vocab_size: int) -> None:
        self._worker, self._port, self._prompts = worker, port, _Prompts(vocab_size)

    def warm_up(self, row: Row) -> None:
        """Kernels compile on first use. Drafts have every length only in a whole answer."""
        if row.kind == "http":
            row = replace(row, prompt_tokens=row.prompt_tokens // 4)
        self._prepare(row, row.new_tokens if row.kind == "drafts" else _WARM_UP_TOKENS)(row.is_ratio)

    def time(self, row: Row, runs: int) -> Timing:
        run, timing, plain, started = self._prepare(row, row.new_tokens), Timing(), [], time.perf_counter()
        while len(timing.values) < runs and not (timing.values and time.perf_counter() > started + _PATIENCE_S):
            plain.append(run(False) if row.is_ratio else 1)
            before = self._worker.call(Subject.counts)
            timing.values.append(run(row.is_ratio) / plain[-1])
            timing.counts += self._worker.call(Subject.counts) - before
        if len(timing.values) < runs:
            timing.notes.append(f"only {len(timing.values)} of {runs} runs")
        if row.is_ratio:
            timing.notes.append(f"{statistics.median(plain):,.0f} tokens/s without")
        self._verify(row, timing)
        return timing

    def profile(self, row: Row) -> str:
        run = self._prepare(row, _PROFILED_TOKENS * (4 if row.kind == "drafts" else 1))
        self._worker.call(Subject.start_profile)
        try:
            run(row.is_ratio)
        finally:
            report = self._worker.call(Subject.stop_profile)
        return report

    def _prepare(self, row: Row, new_tokens: int) -> Callable[[bool], float]:
        """Return what does one run, with or without speculation, and returns its tokens a second."""
        call = self._worker.call
        controls = {"max_tokens": min(new_tokens, row.new_tokens), "temperature": 0, "ignore_eos": True, **row.controls}

        def prompts() -> list[list[int]]:
            return self._prompts(row.sequences, row.prompt_tokens)

        call(Subject.prefill, self._prompts(1, 2))  # waits out any step that ran ahead
        if row.kind == "prefill":
            return lambda _: call(Subject.prefill, prompts())
        if row.kind == "http":
            return lambda _: asyncio.run(asyncio.wait_for(self._streams(prompts(), controls), self._worker.timeout))
        call(Subject.prefill, cached := prompts())  # so that all the answers begin together
        return lambda speculate: call(Subject.decode, cached, controls, speculate)

    async def _streams(self, prompts: list[list[int]], controls: dict[str, Any]) -> float:
        started = time.perf_counter()
        tokens = sum(await asyncio.gather(*(fetch(self._port, "/v1/completions", each, controls) for each in prompts)))
        if tokens != len(prompts) * controls["max_tokens"]:
            raise RuntimeError(f"{len(prompts)} streams of {controls['max_tokens']} tokens had {tokens} in all.")
        return tokens / (time.perf_counter() - started)

    def _verify(self, row: Row, timing: Timing) -> None:
        counts = timing.counts
        drafted, accepted = (counts[f"{each}_tokens"] / counts["generated_tokens"] for each in ("drafted", "accepted"))
        cached = counts["cached_tokens"] / counts["prompt_tokens"]
        if row.is_ratio:
            timing.notes.append(f"for each token, {drafted:.2f} drafted and {accepted:.2f} accepted")
            timing.is_void = drafted > _FEW if row.kind == "no drafts" else not accepted
        if cached > _FEW if row.kind in ("prefill", "http") else cached < _MOST:
            timing.notes.append(f"{cached:.0%} of the prompts was cached")
        if counts["preemptions"]:
            timing.notes.append(f"{counts['preemptions']} pre-emptions")
        if row.kind == "http":
            with httpx.Client(base_url=f"http://127.0.0.1:{self._port}", trust_env=False, timeout=30) as client:
                events = len(stream(client, self._prompts(1, 8)[0], _WARM_UP_TOKENS).arrivals)
            if events < _MOST * _WARM_UP_TOKENS:
                timing.notes.append(f"only {events} events for {_WARM_UP_TOKENS} tokens")
                timing.is_void = True
