"""The model in a worker process, behind the server that `infercore serve` runs."""

import asyncio
import itertools
import string
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tokenizers

from benchmarks.gpu_speed.kernel_profile import KernelProfile
from benchmarks.gpu_speed.rows import Row
from infercore import AsyncLLM, SamplingParams
from infercore.bench.timing import Arrival, decode_speed
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore.runtime.speculation.policy import Speculation
from infercore.server import serving
from infercore.server.app import create_app

_COUNTS = ("prompt_tokens", "cached_tokens", "generated_tokens", "drafted_tokens", "accepted_tokens", "preemptions")
_SPARE_TOKENS, _SPARE_SEQUENCES = 32, 4  # for unfilled pages, drafts, and the scheduler's headroom
_STATES_A_SEQUENCE = 2  # its own, and its prompt's snapshot


@dataclass(frozen=True)
class Device:
    name: str
    free_bytes: int
    bandwidth: float


class _LLM(AsyncLLM):
    def speculate(self, is_on: bool) -> None:
        self._loaded.fleet.drivers[0].speculate(Speculation() if is_on else None, None)


class Subject:
    """`settings` are the arguments of `AsyncLLM`. Its limits suit all of `rows`, whichever of them are timed."""

    def __init__(self, settings: Mapping[str, Any], rows: list[Row]) -> None:
        self._context = max(row.length for row in rows) + _SPARE_TOKENS
        limits = {"max_context": self._context, "max_sequences": max(row.sequences for row in rows)}
        self._settings = {**settings, **limits, "random_weights": True, "speculate": False}

    async def memory_for(self, rows: list[Row]) -> int:
        """Return the bytes in which these rows run with no pre-emption."""
        factory = EngineFactory(**self._settings)
        costs, whole = await factory.estimate(), factory.whole
        layers = [costs.layer(index) for index in whole.layers]
        token, state = sum(each.token_bytes for each in layers), sum(each.state_bytes for each in layers)

        def cache(row: Row) -> int:
            each = (row.length + _SPARE_TOKENS) * token + _STATES_A_SEQUENCE * state
            return (row.sequences + _SPARE_SEQUENCES * (row.sequences > 1)) * each

        return costs.stage_memory(whole.layers, whole.n_layers, self._context) + max(map(cache, rows))

    async def device(self) -> Device:
        costs = await EngineFactory(**self._settings).estimate()
        name = costs.device
        if name.startswith("cuda"):
            import torch

            name = torch.cuda.get_device_name(name)
        return Device(name, costs.device_memory or 0, costs.bandwidth or 0)

    async def load(self, memory: int, scratch: Path) -> tuple[int, int]:
        """Return the server's port, and the size of the vocabulary."""
        _write_tokenizer(scratch, Checkpoint(self._settings["model"], random_weights=True).spec.vocab_size)
        self._llm = llm = _LLM(**self._settings, memory=memory, tokenizer=scratch)
        await llm.start()
        listener = serving.listen("127.0.0.1", 0)
        self._server = asyncio.create_task(serving.serve(llm, create_app(llm), listener, 0, owns_nodes=False))
        return listener.getsockname()[1], llm.tokenizer.vocab_size

    async def prefill(self, prompts: list[list[int]]) -> float:
        """Return the prompt tokens that were computed in a second. The prompts stay cached."""
        params = SamplingParams(max_tokens=1, temperature=0, ignore_eos=True)
        arrivals, computed = await self._run(prompts, params)
        return computed / arrivals[-1][1]

    async def decode(self, prompts: list[list[int]], controls: dict[str, Any], speculate: bool = False) -> float:
        self._llm.speculate(speculate)
        try:
            return decode_speed((await self._run(prompts, SamplingParams(**controls)))[0])
        finally:
            self._llm.speculate(False)

    async def counts(self) -> Counter[str]:
        """Return running totals, with each thread's CPU time in microseconds."""
        status = self._llm.status()
        used = {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}
        engines = [each.native_id or 0 for each in threading.enumerate() if each.name.startswith("infercore-engine")]
        return Counter(
            **{name: status[name] for name in _COUNTS},
            steps=status["stages"][0]["steps"],
            loop_us=round(time.thread_time() * 1e6),
            engine_us=round(sum(used.get(each, 0) for each in engines) * 1e6),
        )

    async def start_profile(self) -> None:
        self._steps = (await self.counts())["steps"]
        self._profile = KernelProfile(self._settings["device"])

    async def stop_profile(self) -> str:
        return self._profile.stop((await self.counts())["steps"] - self._steps)

    async def _run(self, prompts: list[list[int]], params: SamplingParams) -> tuple[list[Arrival], int]:
        started = time.perf_counter()
        with await self._llm.submit(prompts, params) as answers:
            arrivals = [(delta.index, time.perf_counter() - started) async for delta in answers for _ in delta.tokens]
        return arrivals, answers.usage.prompt_tokens - answers.usage.cached_tokens


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """A byte-level vocabulary of words, so that each token is detokenised as a real one is, and has some text."""
    words = itertools.islice(itertools.product(string.ascii_lowercase, repeat=4), vocab_size)
    vocabulary = {"\u0120" + "".join(word): token for token, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
