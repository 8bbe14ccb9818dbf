"""Measures the runtime's own cost, on the dummy engine.

Run it from the repository's root, with nothing else running: python -m benchmarks.runtime
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, server, stream
from infercore import AsyncLLM, SamplingParams

RUNS, STREAMS, REQUESTS = 7, 256, 10_000
SERVE = (*INFERCORE, "serve", "--engine", "dummy", "--model", "dummy-stateful", "--max-sequences", STREAMS)


async def token_times(model: str) -> None:
    """`dummy` computes nothing. `dummy-stateful` runs on a thread, samples, and has tokens drafted for it."""
    early, late = [], []
    async with AsyncLLM(model, engine="dummy") as llm:
        for run in range(RUNS):
            params = SamplingParams(max_tokens=10_200, ignore_eos=True, seed=run)
            times = [time.perf_counter() async for delta in llm.stream("Go", params) for _ in delta.tokens]
            early.append((times[300] - times[100]) / 200 * 1e6)
            late.append((times[10_199] - times[9_999]) / 200 * 1e6)
    print(f"| A token of `{model}`, from the 100th, µs | {spread(early, 0)} |")
    print(f"| The same from the 10,000th, µs | {spread(late, 0)} |")


def many_streams() -> None:
    limits = httpx.Limits(max_connections=STREAMS)
    with (
        server(*SERVE, "--engine-option", "delay=0.01") as started,  # slow enough that all are running at once
        httpx.Client(base_url=started.base_url, limits=limits, timeout=300, trust_env=False) as client,
        ThreadPoolExecutor(STREAMS) as pool,
    ):
        answers = list(pool.map(lambda index: stream(client, f"Story {index}", 100), range(STREAMS)))  # an error raises
    at_once = sum(each.arrivals[0] <= min(other.arrivals[-1] for other in answers) for each in answers)
    print(f"| Streams that ended whole, and that ran at once | {len(answers)}, {at_once} |")


def memory() -> None:
    """The cache holds as many finished sequences as there may be running ones, so the first thousand fill it."""

    def ask(index: int) -> None:
        if index % 3:
            stream(client, f"Story {index}", 8)
            return
        with client.stream(
            "POST", "/v1/completions", json={"prompt": "Go", "max_tokens": 9999, "stream": True}
        ) as reply:
            next(reply.iter_lines())

    with server(*SERVE) as client, ThreadPoolExecutor(8) as pool:
        sizes = []
        for start in range(0, REQUESTS, 1000):
            list(pool.map(ask, range(start, start + 1000)))
            sizes.append(psutil.Process(client.pid).memory_info().rss / 2**20)
    print(f"| Memory after 1,000, 5,000 and 10,000 requests, MiB | {sizes[0]:.1f}, {sizes[4]:.1f}, {sizes[-1]:.1f} |")


def main() -> None:
    print("| Work | Measured |\n|---|---|")
    for model in ("dummy", "dummy-stateful"):
        asyncio.run(token_times(model))
    many_streams()
    memory()


if __name__ == "__main__":
    main()
