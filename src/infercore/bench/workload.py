"""Sends batches of random prompts to a model, as any other caller would."""

import asyncio
import logging
import random
import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle
from statistics import median
from typing import Any

from infercore.bench import host
from infercore.bench.report import Level, Report
from infercore.bench.timing import Arrival, decode_speed, first_token_seconds
from infercore.contract import ConfigError, DeviceFigures, SamplingParams
from infercore.engine.machine import default_threads
from infercore.llm import AsyncLLM
from infercore.runtime.stage import Stage

logger = logging.getLogger(__name__)

_WARM_UP_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class Workload:
    concurrencies: tuple[int, ...]
    prompt_tokens: int
    new_tokens: int
    runs: int

    def __post_init__(self) -> None:
        limits = [("concurrency", count, 1, 4096) for count in self.concurrencies]
        limits += [("prompt-tokens", self.prompt_tokens, 1, 2**20), ("new-tokens", self.new_tokens, 2, 2**20)]
        for name, value, low, high in (*limits, ("runs", self.runs, 1, 1000)):
            if not low <= value <= high:
                raise ConfigError(f"--{name} must be from {low} to {high}, not {value}.")

    def fitted(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Size the model to the work, so that a KV cache that is made up front does not count as its memory."""
        needs = {"max_sequences": max(self.concurrencies), "max_context": self.prompt_tokens + self.new_tokens}
        for name, needed in needs.items():
            if settings.get(name, needed) < needed:
                raise ConfigError(f"--{name.replace('_', '-')} is {settings[name]}, but this work needs {needed}.")
        return {**needs, "threads": default_threads(), **settings}


class _Prompts:
    """Random ids. Each prompt begins with the next id in turn, so that none shares a prefix with a recent one."""

    def __init__(self, vocab_size: int) -> None:
        self._ids, self._firsts, self._chance = range(vocab_size), cycle(range(vocab_size)), random.Random(0)

    def __call__(self, count: int, length: int) -> list[list[int]]:
        return [[next(self._firsts), *self._chance.choices(self._ids, k=length - 1)] for _ in range(count)]


class _Subject(AsyncLLM):
    @property
    def stage(self) -> Stage:
        (stage,) = self._loaded.fleet.drivers[0].stages
        assert isinstance(stage, Stage)
        return stage


async def measure(settings: Mapping[str, Any], workload: Workload) -> Report:
    """`settings` are the keyword arguments of `AsyncLLM`."""
    settings = workload.fitted(settings)
    levels, devices = [], []
    async with (llm := _Subject(**settings)):
        prompts = _Prompts(llm.tokenizer.vocab_size)
        # Ascending, because the host's peak memory cannot be reset.
        for concurrency in sorted(set(workload.concurrencies)):
            level, device = await _measure_level(llm, workload, concurrency, prompts)
            levels.append(level)
            devices += [device] if device else []
        model, engine, capabilities = llm.model_id, llm.stage.engine_name, llm.stage.capabilities
    # The host is measured last, so that its buffers count in no peak.
    bandwidths = [device.copy_bandwidth for device in devices]
    bandwidth = max(bandwidths) if devices else await asyncio.to_thread(host.copy_bandwidth, settings["threads"])
    return Report(
        model=model,
        random_weights=settings.get("random_weights", False),
        engine=engine,
        device=capabilities.device,
        device_name=devices[0].name if devices else None,
        precision=capabilities.precision,
        threads=settings["threads"],
        prompt_tokens=workload.prompt_tokens,
        new_tokens=workload.new_tokens,
        runs=workload.runs,
        copy_bytes_per_s=bandwidth,
        weight_bytes=capabilities.weight_bytes,
        levels=tuple(levels),
    )


async def _measure_level(
    llm: _Subject, workload: Workload, concurrency: int, prompts: _Prompts
) -> tuple[Level, DeviceFigures | None]:
    await _run(llm, prompts(concurrency, workload.prompt_tokens), min(_WARM_UP_TOKENS, workload.new_tokens))
    prefills, decodes, firsts = [], [], []
    for index in range(workload.runs):
        logger.info("Concurrency %d, run %d of %d.", concurrency, index + 1, workload.runs)
        await _run(llm, prompts(1, min(2, workload.prompt_tokens)), 1)  # waits out any step that ran ahead
        own = prompts(concurrency, workload.prompt_tokens)
        arrivals, computed = await _run(llm, own, 1)
        prefills.append(computed / arrivals[-1][1])
        firsts.append(first_token_seconds(arrivals))
        # The prompts are now cached, if the engine can fork, so all the answers begin together.
        decodes.append(decode_speed((await _run(llm, own, workload.new_tokens))[0]))
    peak = host.peak_memory()
    device = await llm.stage.engine.measure_device()
    level = Level(
        concurrency=concurrency,
        prefill_tokens_per_s=median(prefills),
        decode_tokens_per_s=median(decodes),
        first_token_s=median(firsts),
        peak_host_bytes=peak,
        peak_device_bytes=device.peak_memory if device else None,
    )
    return level, device


async def _run(llm: AsyncLLM, prompts: list[list[int]], new_tokens: int) -> tuple[list[Arrival], int]:
    """Return the arrivals, and how many prompt tokens were computed rather than reused."""
    params = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    started = time.perf_counter()
    with await llm.submit(prompts, params) as generation:
        arrivals = [(delta.index, time.perf_counter() - started) async for delta in generation for _ in delta.tokens]
    return arrivals, generation.usage.prompt_tokens - generation.usage.cached_tokens
