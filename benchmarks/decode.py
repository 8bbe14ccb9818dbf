"""Times one stream's decoding through the HTTP APIs of infercore and llama.cpp, in alternating runs.

Run it from the repository's root, with nothing else running: python -m benchmarks.decode
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks import llama_cpp
from benchmarks.figures import spread

PEER_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
PROMPT = "Here is a long story about a lighthouse keeper and the storm that changed her life.\n\nChapter {}\n\n"
START_TIMEOUT_S = 900
SETTLE_S = 0.5  # both servers' threads spin for a moment after an answer


@contextmanager
def server(*command: object) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not is_ready(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"This server did not start: {' '.join(arguments)}")
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()


def is_ready(client: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def decode_speed(client: httpx.Client, run: int, tokens: int) -> float:
    """Return tokens a second from the first token to the last, as the client sees them."""
    body = {
        "prompt": PROMPT.format(run + 1),
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    time.sleep(SETTLE_S)
    with client.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        lines = [(time.perf_counter(), line) for line in response.iter_lines() if line.startswith("data: {")]
    chunks = [(arrival, json.loads(line.removeprefix("data: "))) for arrival, line in lines]
    if (counted := chunks[-1][1]["usage"]["completion_tokens"]) != tokens:
        raise SystemExit(f"A server generated {counted} tokens, not {tokens}.")
    arrivals = [arrival for arrival, chunk in chunks if chunk["choices"]]
    return (tokens - 1) / (arrivals[-1] - arrivals[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="one of the SmolLM2 models")
    parser.add_argument("--quantize", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--llama-cpp", type=Path, help="the bin folder of a native build; by default one is built")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the build and the GGUF files")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    programs = options.llama_cpp or llama_cpp.build(options.work)
    print("| Precision | infercore, tokens/s | llama.cpp, tokens/s | Ratio |\n|---|---|---|---|")
    for precision in options.quantize:
        gguf = llama_cpp.quantized(programs, options.model, PEER_TYPES[precision], options.work)
        ours = [sys.executable, "-m", "infercore", "serve", "--engine", "onnx", "--quantize", precision]
        with (
            server(*ours, "--model", options.model, "--threads", options.threads) as infercore,
            server(programs / "llama-server", "--model", gguf, "--threads", options.threads, "--parallel", 1) as peer,
        ):
            speeds: dict[httpx.Client, list[float]] = {infercore: [], peer: []}
            for run in range(options.runs + 1):
                for client in (infercore, peer) if run % 2 else (peer, infercore):
                    speeds[client].append(decode_speed(client, run, options.tokens))
        mine, theirs = speeds[infercore][1:], speeds[peer][1:]  # the first run warms up
        ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
        cells = f"{precision} against {PEER_TYPES[precision]}", spread(mine, 1), spread(theirs, 1), spread(ratios, 2)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
