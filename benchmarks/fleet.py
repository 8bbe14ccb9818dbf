"""Times replicas on a real Ray cluster in network namespaces, and how many tokens one head can route. It needs Linux.

Run it from the repository's root, with nothing else running: python -m benchmarks.fleet
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import httpx
import psutil

from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, node, server

DUMMY = ("--engine", "dummy")
MODEL = (*DUMMY, "--model", "dummy-stateful", "--no-speculate")

_SETTLE_S, _WINDOW_S = 2, 5


@contextmanager
def loaded(client: httpx.Client, streams: int, tokens: int) -> Iterator[None]:
    """Keep that many answers streaming. They are read and not parsed, to leave the cores to the server."""
    is_over = False

    def ask(index: int) -> None:
        body = {"prompt": f"{index} begins", "max_tokens": tokens + index, "temperature": 0, "stream": True}
        while not is_over:
            with client.stream("POST", "/v1/completions", json=body) as response:
                for _ in response.raise_for_status().iter_raw():
                    if is_over:
                        return

    with ThreadPoolExecutor(streams) as pool:
        askers = [pool.submit(ask, index) for index in range(streams)]
        try:
            time.sleep(_SETTLE_S)
            yield
        finally:
            is_over = True
        for asker in askers:
            asker.result()


def measure(client: httpx.Client, pid: int, streams: int, tokens: int) -> tuple[float, float]:
    """Return the tokens a second, and the tokens for each second of the head's own processor time."""

    def reading() -> tuple[float, float, float]:
        generated, times = client.get("/cluster").json()["generated_tokens"], psutil.Process(pid).cpu_times()
        return generated, time.perf_counter(), times.user + times.system

    with loaded(client, streams, tokens):
        before = reading()
        time.sleep(_WINDOW_S)
        count, seconds, busy = (later - earlier for earlier, later in zip(before, reading(), strict=True))
    return count / seconds, count / busy


def scaling(runs: int) -> None:
    """Each replica has two stages and eight sequences, and 32 clients keep both fleets full."""
    support: Any = import_module("tests.support.raylets")
    with support.Ray() as ray, ExitStack() as stack:
        for _ in range(2):
            ray.add(3)
        options = *MODEL, "--engine-option", "delay=0.005", "--max-sequences", 8, "--nodes", 2, "--replicas"
        heads = [stack.enter_context(ray.serving(*options, replicas)) for replicas in (1, 2)]
        turns = [[measure(head.http, head.process.pid, 32, 40)[0] for head in heads] for _ in range(runs)]
    print("One replica, tokens/s:", spread([one for one, _ in turns], 0))
    print("Two replicas, tokens/s:", spread([two for _, two in turns], 0))
    print("Ratio:", spread([two / one for one, two in turns], 2))


def routing(runs: int) -> None:
    """With no delay, two replicas of one node each send tokens as fast as the cores let them."""
    with node(*DUMMY) as first, node(*DUMMY) as second:
        peers = "--peer", first.address, "--peer", second.address, "--replicas", 2, "--split", "0,8"
        with server(*INFERCORE, "serve", *MODEL, *peers) as client:
            turns = [measure(client, client.pid, 64, 300) for _ in range(runs)]
    print("Routed, tokens/s:", spread([rate for rate, _ in turns], 0))
    print("Routed for each second of the head's processor time:", spread([own for _, own in turns], 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    scaling(runs)
    routing(runs)


if __name__ == "__main__":
    main()
