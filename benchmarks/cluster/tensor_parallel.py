"""Times one answer on a group of two 1-thread machines, against one machine and llama.cpp's RPC, over several links.

Each machine is a network namespace and a core. Run it as root on Linux, from the repository's root, with nothing else
running: python -m benchmarks.cluster.tensor_parallel
"""

import argparse
import ctypes
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks import llama_cpp
from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, STORY, Client, running, server, stream
from infercore.cluster.net.trust import VARIABLE, new_token
from infercore.models import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ONE_THREAD = ("--engine", "native", "--threads", 1)
SETTINGS = ("--model", MODEL, "--quantize", "int4", "--max-context", 2048, *ONE_THREAD)
# The cores are alike, and a busy host can make either seem the slower for a moment.
PAIR = ("--tensor-parallel", 2, "--tensor-split", "1,1")
LINKS = {"direct": 0, "1 Gbit/s": 0, "0.25 ms": 0.25, "2 ms": 2}  # with the milliseconds that a relay adds each way
HEAD, NODE, RELAY = "10.0.0.1", "10.0.0.2", "127.0.0.2"
NODE_PORT, GROUP_PORT, SPARE_PORT, SPARE_GROUP_PORT, RPC_PORT, TENSOR_PORT = range(7411, 7417)
PORTS = (*range(NODE_PORT, TENSOR_PORT + 1), TENSOR_PORT + 1000)  # llama.cpp's workers meet on the last
ONE, GROUP = "infercore, one machine", "infercore, a group of two"
TOKENS, PROMPT = 32, 256
_SETTLE_S = 0.2


def on_core(index: int) -> tuple[object, ...]:
    return "taskset", "--cpu-list", sorted(os.sched_getaffinity(0))[index]


@contextmanager
def machines(link: str) -> Iterator[tuple[object, ...]]:
    """Move this thread to the head node's machine, and give what begins a command on the other."""

    def enter(namespace: Any) -> None:
        if ctypes.CDLL(None).setns(namespace.fileno(), 0):
            raise SystemExit("Only root can enter a network namespace.")

    with import_module("tests.support.network").Network() as network, open("/proc/self/ns/net") as home:
        head, node = network.host(HEAD), network.host(NODE)
        for address in (HEAD, NODE) if link == "1 Gbit/s" else ():
            network.throttle(address, "1gbit")
        with open(f"/proc/{head.pid}/ns/net") as namespace:
            enter(namespace)
        try:
            yield tuple(node.prefix)
        finally:
            enter(home)


def await_port(host: str, port: int) -> None:
    for _ in range(600):
        with suppress(ConnectionRefusedError), socket.create_connection((host, port)):
            return
        time.sleep(0.1)
    raise SystemExit(f"Nothing listens on {host}:{port}.")


def start_ours(stack: ExitStack, there: tuple[object, ...], host: str) -> dict[str, Client]:
    """The other machine is reached at `host`. A second node there is left free, for `infercore plan` to ask."""
    for port, group_port in ((NODE_PORT, GROUP_PORT), (SPARE_PORT, SPARE_GROUP_PORT)):
        ports = "--listen", f"{NODE}:{port}", "--group-port", group_port
        stack.enter_context(running(*there, *on_core(1), *INFERCORE, "node", *ports, *ONE_THREAD))
    serve = (*INFERCORE, "serve", *SETTINGS, "--no-speculate")
    return {
        ONE: stack.enter_context(server(*on_core(0), *serve)),
        GROUP: stack.enter_context(server(*on_core(0), *serve, "--peer", f"{host}:{NODE_PORT}", *PAIR)),
        "infercore, two threads in one process": stack.enter_context(server(*serve, "--threads", 2)),
    }


def start_theirs(
    stack: ExitStack, there: tuple[object, ...], host: str, programs: Path, gguf: Path
) -> dict[str, Client]:
    """Its server computes only through RPC workers where it splits tensors, so the first machine has one too."""
    worker = (*llama_cpp.HUGE_PAGES, programs / "ggml-rpc-server", "-t", 1, "--host")
    for port in (RPC_PORT, TENSOR_PORT):
        stack.enter_context(running(*there, *on_core(1), *worker, NODE, "--port", port))
        await_port(NODE, port)
    stack.enter_context(running(*on_core(0), *worker, "127.0.0.1", "--port", TENSOR_PORT))
    await_port("127.0.0.1", TENSOR_PORT)
    serve = (*on_core(0), *llama_cpp.HUGE_PAGES, programs / "llama-server", "--model", gguf, "--threads", 1)
    serve = (*serve, "--ctx-size", 2048, "--parallel", 1, "--cache-ram", 0, "--load-mode", "none")
    both = f"{host}:{TENSOR_PORT},127.0.0.1:{TENSOR_PORT}"
    return {
        "llama.cpp, one machine": stack.enter_context(server(*serve)),
        "llama.cpp, RPC by layers": stack.enter_context(server(*serve, "--rpc", f"{host}:{RPC_PORT}", "-ngl", 12)),
        "llama.cpp, RPC by tensors": stack.enter_context(server(*serve, "--rpc", both, "-ngl", 99, "-sm", "tensor")),
    }


def plan(*options: object) -> tuple[bool, float]:
    """Return whether it has a group, and the speed that it predicts."""
    command = (*on_core(0), *INFERCORE, "plan", *SETTINGS, *options)
    text = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout
    return "tensor parallelism" in text, float(re.findall(r"Predicted: (\S+)", text)[0])


def compare(link: str, host: str, clients: dict[str, Client], runs: int) -> None:
    decode, prefill, predicted = (defaultdict[str, list[float]](list) for _ in range(3))
    peer, chosen = ("--peer", f"{host}:{SPARE_PORT}"), 0
    for run in range(-1, runs):  # the first warms up
        for name in list(clients)[:: 1 if run % 2 else -1]:
            prediction = plan(*(*peer, *PAIR) * (name == GROUP))[1] if name in (ONE, GROUP) else 0
            time.sleep(_SETTLE_S)
            speed = stream(clients[name], STORY.format(run), TOKENS).speed
            wait = stream(clients[name], [1000 + run, *range(2001, 2000 + PROMPT)], 1).wait
            if run >= 0:
                decode[name].append(speed)
                prefill[name].append(PROMPT / wait)
                predicted[name].append(prediction / speed)
        chosen += run >= 0 and plan(*peer)[0]
    for name in clients:
        cells = [link, name]
        for speeds in (decode, prefill):
            ratios = [own / one for own, one in zip(speeds[name], speeds[ONE], strict=True)]
            cells += [f"{statistics.median(speeds[name]):.1f}", "" if name == ONE else spread(ratios, 2)]
        cells += [spread(predicted[name], 2) if name in (ONE, GROUP) else "", f"{chosen} of {runs}" * (name == GROUP)]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", nargs="+", choices=LINKS, default=LINKS)
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the build and the GGUF file")
    parser.add_argument("--instructions", default="best", help="narrower ones make a core, not the memory, the limit")
    options = parser.parse_args()
    os.environ["INFERCORE_ENGINE_OPTION"] = f"instructions={options.instructions}"
    Checkpoint(MODEL).weights.embedding()  # downloads them, which the namespaces cannot
    if not options.no_peer:
        options.work.mkdir(parents=True, exist_ok=True)
        gguf = llama_cpp.quantized(programs := llama_cpp.build(options.work), MODEL, ["Q4_0"], options.work)["Q4_0"]
    os.environ.update({VARIABLE: new_token(), "HF_HUB_OFFLINE": "1"})
    print("| Link | Server | Decode, tokens/s | Over one machine | Prefill, tokens/s | Over one machine ", end="")
    print("| Predicted over measured | Chosen |\n|---|---|---|---|---|---|---|---|")
    for link in options.links:
        with machines(link) as there, ExitStack() as stack:
            host = RELAY if LINKS[link] else NODE
            if LINKS[link]:
                relay = (sys.executable, "-m", "benchmarks.cluster.relay", LINKS[link], RELAY, NODE, *PORTS)
                stack.enter_context(running(*relay))
            clients = start_ours(stack, there, host)
            if not options.no_peer:
                clients |= start_theirs(stack, there, host, programs, gguf)
            compare(link, host, clients, options.runs)


if __name__ == "__main__":
    main()
