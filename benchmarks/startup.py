"""Times `infercore --help`, and `infercore run` up to its first token, with the conversion cached.

Run it from the repository's root, with nothing else running: python -m benchmarks.startup

With --checksums it measures their share of a start instead: alone, or through a node that has fetched every layer.
"""

import argparse
import os
import resource
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.figures import spread
from benchmarks.servers import free_port, node
from infercore.engine.checksums import RECORDS
from infercore.models import Checkpoint

COMMAND = [sys.executable, "-m", "infercore"]


def seconds_to_first_byte(*arguments: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        elapsed = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"infercore {' '.join(arguments)} failed.")
    return elapsed


def seconds_through_a_node(run: list[str], engine: list[str], layers: int) -> float:
    """From the start of the node, which has no Hub cache and so keeps its own copy of the weights."""
    started, port = time.perf_counter(), free_port()
    own = {"HF_HUB_CACHE": os.environ["INFERCORE_CACHE_DIR"], "HF_HUB_OFFLINE": "1"}
    with ExitStack() as stack:
        with patch.dict(os.environ, own):
            peer = stack.enter_context(node(*engine, address=f"127.0.0.1:{port}"))
        while peer.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.01)
        listening = time.perf_counter() - started
        return listening + seconds_to_first_byte(*run, "--peer", peer.address, "--split", f"0,{layers}")


def compare_checksums(label: str, start: Callable[[], float], runs: int, work: Path) -> None:
    """Alternates between a cache and links to the same files with no records, which are not checked."""
    work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work) as checked, TemporaryDirectory(dir=work) as bare:
        os.environ["INFERCORE_CACHE_DIR"] = checked
        start()
        shutil.copytree(checked, bare, copy_function=os.link, ignore=lambda *_: [RECORDS], dirs_exist_ok=True)
        seconds: dict[str, list[float]] = {checked: [], bare: []}
        for cache in [checked, bare] * runs:
            os.environ["INFERCORE_CACHE_DIR"] = cache
            seconds[cache].append(start())
    share = 1 - min(seconds[bare]) / min(seconds[checked])
    times = f"checked {spread(seconds[checked], 2)}, unchecked {spread(seconds[bare], 2)}"
    print(f"{label}, s: {times}. Of the fastest start, checking is {share:.1%}.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--runs", type=int, default=9)
    parser.add_argument("--engine")
    parser.add_argument("--checksums", nargs="+", choices=["alone", "node"], default=[])
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the caches of --checksums")
    options = parser.parse_args()
    engine = ["--engine", options.engine] if options.engine else []
    run = ["run", "Why is the sky blue?", "--model", options.model, "--quantize", options.quantize, *engine]
    run += ["--max-tokens", "1" if options.checksums else "64"]
    if "alone" in options.checksums:
        compare_checksums("Alone", partial(seconds_to_first_byte, *run), options.runs, options.work)
    if "node" in options.checksums:
        start = partial(seconds_through_a_node, run, engine, Checkpoint(options.model).spec.n_layers)
        compare_checksums("Through a node", start, options.runs, options.work)
    if options.checksums:
        return
    conversion = seconds_to_first_byte(*run)
    print(f"The first start, with any download and conversion, s: {conversion:.1f}")
    print("--help, s:", spread([seconds_to_first_byte("--help") for _ in range(options.runs)], 2))
    print("First token, s:", spread([seconds_to_first_byte(*run) for _ in range(options.runs)], 2))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak resident memory of any of these runs, MB: {peak / 1e6:.0f}")


if __name__ == "__main__":
    main()
