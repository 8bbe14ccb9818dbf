"""Compares the peak memory of a machine that has half of SmolLM2-1.7B with that of one process that has it all.

Run it on Linux, from the repository's root: python -m benchmarks.cluster.memory
"""

import argparse
import os
import re
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.servers import INFERCORE, arrivals, node, server

MODEL = ("--model", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "--max-context", 2048)
TOKENS = 64


def peak(pid: int) -> int:
    """In MiB, with any mapped files that it has touched."""
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kib) // 1024


def whole(engine: tuple[object, ...], quantize: str) -> int:
    with server(*INFERCORE, "serve", *MODEL, "--quantize", quantize, *engine) as client:
        arrivals(client, 0, TOKENS)
        (process,) = psutil.Process().children()
        return peak(process.pid)


def halves(engine: tuple[object, ...], quantize: str) -> list[int]:
    with ExitStack() as stack:
        nodes = [stack.enter_context(node(*engine)) for _ in range(2)]
        peers = [word for each in nodes for word in ("--peer", each.address)]
        client = stack.enter_context(
            server(*INFERCORE, "serve", *MODEL, "--quantize", quantize, *engine, *peers, "--split", "0,12,12")
        )
        arrivals(client, 0, TOKENS)
        return [peak(each.process.pid) for each in nodes]


def members(engine: tuple[object, ...], quantize: str) -> list[int]:
    """The leader is the head node, so it has the server and the tokenizer too."""
    with node(*engine) as follower:
        group = "--peer", follower.address, "--tensor-parallel", 2, "--tensor-split", "1,1"
        with server(*INFERCORE, "serve", *MODEL, "--quantize", quantize, *engine, *group) as client:
            arrivals(client, 0, TOKENS)
            return [peak(client.pid), peak(follower.process.pid)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", default=["onnx", "torch"])
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--group", action="store_true", help="share each layer, by tensor parallelism")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the converted weights")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print("| Engine | Start | Whole, MiB | First half, MiB | Second half, MiB |\n|---|---|---|---|---|")
    for name in options.engines:
        engine = ("--engine", name, "--device", "cpu", "--threads", 1)
        with TemporaryDirectory(dir=options.work) as cache:
            for start in ("first", "later"):
                os.environ["INFERCORE_CACHE_DIR"] = f"{cache}/whole"
                alone = whole(engine, options.quantize)
                os.environ["INFERCORE_CACHE_DIR"] = f"{cache}/halves"
                peaks = (members if options.group else halves)(engine, options.quantize)
                cells = (f"{half} ({half / alone:.0%})" for half in peaks)
                print(f"| {name} | {start} | {alone} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
