"""Starts servers on loopback, and times their answers as a client sees them."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx

INFERCORE = (sys.executable, "-m", "infercore")

_PROMPT = "Here is a long story about a lighthouse keeper and the storm that changed her life.\n\nChapter {}\n\n"
_START_TIMEOUT_S = 900
_SETTLE_S = 0.5  # a server's threads spin for a moment after an answer


@dataclass(frozen=True)
class Node:
    process: "subprocess.Popen[bytes]"
    address: str


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


@contextmanager
def running(*command: object) -> Iterator["subprocess.Popen[bytes]"]:
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def node(*options: object, address: str | None = None) -> Iterator[Node]:
    address = address or f"127.0.0.1:{free_port()}"
    with running(*INFERCORE, "node", "--listen", address, "--name", address, *options) as process:
        yield Node(process, address)


@contextmanager
def server(*command: object) -> Iterator[httpx.Client]:
    port = free_port()
    with (
        running(*command, "--host", "127.0.0.1", "--port", port) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not _is_ready(client):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"This server did not start: {' '.join(map(str, command))}")
            time.sleep(0.2)
        yield client


def arrivals(client: httpx.Client, number: int, tokens: int) -> list[float]:
    """Stream a greedy answer to the prompt of that `number`, and return the time at which each piece came."""
    body = {
        "prompt": _PROMPT.format(number + 1),
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with client.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        lines = [(time.perf_counter(), line) for line in response.iter_lines() if line.startswith("data: {")]
    chunks = [(arrival, json.loads(line.removeprefix("data: "))) for arrival, line in lines]
    if (chunks[-1][1].get("usage") or {}).get("completion_tokens") != tokens:
        raise SystemExit(f"An answer of {tokens} tokens ended with {chunks[-1][1]}.")
    return [arrival for arrival, chunk in chunks if chunk["choices"]]


def decode_speed(clients: Sequence[httpx.Client], run: int, tokens: int) -> float:
    """Stream an answer from each. Return their tokens a second together, from the first token of any to the last."""
    streams = len(clients)
    time.sleep(_SETTLE_S)
    with ThreadPoolExecutor(streams) as pool:
        times = list(pool.map(lambda index: arrivals(clients[index], run * streams + index, tokens), range(streams)))
    return streams * (tokens - 1) / (max(each[-1] for each in times) - min(each[0] for each in times))


def _is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False
