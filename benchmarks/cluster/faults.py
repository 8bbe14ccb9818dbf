"""Times how soon a head notices a dead or frozen node, and how long eight streams pause.

Run it from the repository's root, with nothing else running: python -m benchmarks.cluster.faults
"""

import argparse
import os
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import httpx

from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, Node, arrivals, node, server
from infercore.cluster.net.trust import VARIABLE, new_token

MODEL = ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32")
ENGINE = ("--engine", "onnx", "--threads", 1)
STREAMS, TOKENS, HEAD_START_S = 8, 96, 2


def wait_for(client: httpx.Client, condition: Callable[[Any], bool]) -> float:
    while not condition(client.get("/cluster").json()):
        time.sleep(0.02)
    return time.perf_counter()


def strike(client: httpx.Client, victim: Node, number: int) -> tuple[float, float]:
    """Return the seconds until the head has dropped the node, and the longest gap in any stream."""
    wait_for(client, lambda status: len(status["stages"]) == 3)
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(arrivals, client, index, TOKENS) for index in range(STREAMS)]
        time.sleep(HEAD_START_S)
        if any(stream.done() for stream in streams):
            raise SystemExit("The answers ended before the fault. Raise TOKENS.")
        struck = time.perf_counter()
        victim.process.send_signal(number)
        noticed = wait_for(client, lambda status: victim.address not in [stage["node"] for stage in status["stages"]])
    return noticed - struck, max(later - earlier for each in streams for earlier, later in pairwise(each.result()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="in each, both workers are killed and frozen in turn")
    rounds = parser.parse_args().rounds
    os.environ[VARIABLE] = new_token()
    results: dict[signal.Signals, list[tuple[float, float]]] = {signal.SIGKILL: [], signal.SIGSTOP: []}
    with ExitStack() as stack:
        nodes = [stack.enter_context(node(*ENGINE)) for _ in range(2)]
        peers = [word for each in nodes for word in ("--peer", each.address)]
        client = stack.enter_context(
            server(*INFERCORE, "serve", *MODEL, *ENGINE, *peers, "--split", "10,10,10", "--no-speculate")
        )
        for index in [0, 1] * rounds:
            for number, measured in results.items():
                measured.append(strike(client, nodes[index], number))
                nodes[index].process.kill()
                nodes[index].process.wait()
                nodes[index] = stack.enter_context(node(*ENGINE, address=nodes[index].address))
    print("| Fault | Noticed after, s | Longest pause, s |\n|---|---|---|")
    for number, measured in results.items():
        noticed, paused = zip(*measured, strict=True)
        print(f"| {number.name} | {spread(list(noticed), 2)} | {spread(list(paused), 1)} |")


if __name__ == "__main__":
    main()
