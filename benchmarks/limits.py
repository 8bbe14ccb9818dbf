"""Measures this machine's limits for reading memory and multiplying bytes, and the native engine's share of each.

Run it from the repository's root, with nothing else running: python -m benchmarks.limits

A shared machine's limits drift, so each probe takes turns with a short piece of the engine's work.
"""

import argparse
import asyncio
import ctypes
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import infercore_native
from benchmarks.figures import spread
from benchmarks.llama_bench import seconds_to_answer
from infercore import LLM
from infercore.contract import Array
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore_native import memory
from infercore_native.compiler import Compiler, Library
from infercore_native.libraries import choose_instructions

_PROBE_BYTES, _STREAMS, _ROUNDS = 2**31, (1, 4, 8, 16), 40_000_000
_NEW_TOKENS, _PROMPT_TOKENS = 12, 128


class _Probes(Library):
    @property
    def sources(self) -> list[Path]:
        return [Path(__file__).with_suffix(".c")]

    @property
    def flags(self) -> list[str]:
        return [*super().flags, f"-I{Path(infercore_native.__file__).with_name('c')}"]


def load_probes(instructions: str) -> ctypes.CDLL:
    with TemporaryDirectory() as scratch:
        built = Compiler.of_environment().build(_Probes(choose_instructions(instructions, Path(scratch))))
        (path := Path(scratch, f"{instructions}.so")).write_bytes(built)
        probes = ctypes.CDLL(str(path))
    probes.multiply_bytes.restype = ctypes.c_size_t
    return probes


def rate(work: Callable[[int], float], threads: int) -> float:
    """Billions a second, of what each thread's `work` says that it has done."""
    with ThreadPoolExecutor(threads) as pool:
        started = time.perf_counter()
        return sum(pool.map(work, range(threads))) / (time.perf_counter() - started) / 1e9


def read_rate(probes: ctypes.CDLL, parts: Array, streams: int) -> float:
    def read(thread: int) -> int:
        probes.read_memory(parts[thread].ctypes, ctypes.c_size_t(len(parts[thread])), ctypes.c_size_t(streams))
        return len(parts[thread])

    return rate(read, len(parts))


def seconds_of(llm: LLM, prompt_tokens: int, new_tokens: int) -> float:
    return seconds_to_answer(llm, random.choices(range(1000, 30_000), k=prompt_tokens), new_tokens)


def print_share(name: str, pairs: list[tuple[float, float]]) -> None:
    ours, limits = (spread(list(each), 1) for each in zip(*pairs, strict=True))
    print(f"| {name} | {limits} | {ours} | {spread([100 * a / b for a, b in pairs], 0)} |", flush=True)


def report(options: argparse.Namespace, instructions: str, precision: str, parts: Array) -> None:
    probes, spec, runs = load_probes(instructions), Checkpoint(options.model).spec, range(options.runs)
    settings: dict[str, Any] = {
        "engine": "native",
        "quantize": precision,
        "engine_options": {"instructions": instructions},
    }
    costs = asyncio.run(EngineFactory(options.model, **settings).estimate())
    read = (costs.head_bytes + sum(layer.weight_bytes - layer.idle_bytes for layer in costs.layers)) * _NEW_TOKENS / 1e9
    # The last layer takes only the last position beyond its attention.
    products = ((spec.n_layers - 1) * spec.layer_parameters + spec.qkv_size * spec.hidden_size) * _PROMPT_TOKENS / 1e9
    streams = max(_STREAMS, key=lambda each: statistics.median(read_rate(probes, parts, each) for _ in range(5)))
    with LLM(options.model, threads=options.threads, speculate=False, **settings) as llm:
        seconds_of(llm, _PROMPT_TOKENS, _NEW_TOKENS)
        pairs = [(read / seconds_of(llm, 1, _NEW_TOKENS), read_rate(probes, parts, streams)) for _ in runs]
        print_share(f"{instructions}, {precision}: decoding, GB/s of weights", pairs)
        pairs = [
            (products / seconds_of(llm, _PROMPT_TOKENS, 1), rate(lambda _: probes.multiply_bytes(_ROUNDS), len(parts)))
            for _ in runs
        ]
        print_share(f"{instructions}, {precision}: prefill, billions of products a second", pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="dense, with like layers")
    parser.add_argument("--instructions", nargs="+", default=["best"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=15)
    options = parser.parse_args()
    parts = memory.zeros(_PROBE_BYTES // options.threads * options.threads, huge=True).reshape(options.threads, -1)
    parts[:] = np.uint8(1)
    print("| Work | The limit | infercore | Share, % |\n|---|---|---|---|")
    for instructions in options.instructions:
        for precision in ("int4", "int8"):
            report(options, instructions, precision, parts)


if __name__ == "__main__":
    main()
