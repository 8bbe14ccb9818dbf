"""Measures the host's CPU time for a token, from the scheduler to the socket, beside the release's.

The engine costs nothing, and recites the manual in a real tokenizer's tokens. All that the serving process does counts,
from reading each request on. The client's time does not. Both versions run on this environment's libraries.

Run it from the repository's root, with nothing else running: python -m benchmarks.host
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import psutil
import tokenizers

from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, server
from infercore.models.hub import tokenizer_folder

RELEASE = "179bae4"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 1 / 3
ROOT = Path(__file__).parent.parent
CONTROLS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "with a repetition penalty": {"repetition_penalty": 1.05},
    "with a stop string": {"stop": ["\nObservation:"]},
    "with a tool": {"tools": [{"type": "function", "function": {"name": "look_up"}}]},
}
ROUTES = {"Streamed completions": "/v1/completions", "Streamed chat": "/v1/chat/completions"}

Work: TypeAlias = list[tuple[str, dict[str, Any]]]
"""A prompt and its controls for each stream."""
Timer: TypeAlias = Callable[[Work], tuple[float, int]]
"""Does the work, and returns the CPU seconds and the count of tokens."""


@contextmanager
def timers(tree: Path, scratch: Path, streams: int) -> Iterator[dict[str, Timer]]:
    """Start the version in `tree`, once as a library and once as a server."""
    path = os.pathsep.join(map(str, (tree / "src", *tree.glob("plugins/*/src"), scratch, ROOT)))
    python, script = ("env", f"PYTHONPATH={path}"), scratch / "script.json"
    library = [*python, sys.executable, "-m", "benchmarks.free_engine", MODEL, str(script), str(streams)]
    options = ("--model", MODEL, "--engine", "free", "--engine-option", f"script={script}", "--max-sequences", streams)
    with (
        subprocess.Popen(library, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker,
        server(*python, *INFERCORE, "serve", *options) as client,
    ):

        def through_library(work: Work) -> tuple[float, int]:
            assert worker.stdin
            assert worker.stdout
            print(json.dumps(work), file=worker.stdin, flush=True)
            seconds, tokens = json.loads(worker.stdout.readline())
            return seconds, tokens

        def through(route: str) -> Timer:
            async def fetch_all(work: Work) -> list[int]:
                return await asyncio.gather(*(fetch(client.base_url.port, route, *each) for each in work))

            def time(work: Work) -> tuple[float, int]:
                before = sum(psutil.Process(client.pid).cpu_times()[:2])
                tokens = sum(asyncio.run(fetch_all(work)))
                return sum(psutil.Process(client.pid).cpu_times()[:2]) - before, tokens

            return time

        yield {"`AsyncLLM.stream`": through_library} | {name: through(route) for name, route in ROUTES.items()}


async def fetch(port: int | None, route: str, prompt: str | list[int], controls: dict[str, Any]) -> int:
    """Stream an answer, and return its count of tokens. It parses no event, so that it keeps up with any server."""
    given = {"messages": [{"role": "user", "content": prompt}]} if "chat" in route else {"prompt": prompt}
    body = json.dumps({**given, **controls, "stream": True, "stream_options": {"include_usage": True}}).encode()
    head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-type: application/json\r\n"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
    reply = await reader.read()
    writer.close()
    await writer.wait_closed()
    if not (count := re.search(rb'"completion_tokens":(\d+)', reply[-1000:])):
        raise SystemExit(f"An answer ended with {reply[-300:]!r}.")
    return int(count[1])


def prepare(scratch: Path, prompt_length: int) -> list[str]:
    """Write the engine's script and its entry point. Return prompts that all begin differently."""
    tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_folder(MODEL) / "tokenizer.json"))
    script = tokenizer.encode("\n".join(each.read_text() for each in sorted(ROOT.glob("docs/*.md")))).ids
    script = [token for token in script if token not in tokenizer.get_added_tokens_decoder()]
    (scratch / "script.json").write_text(json.dumps(script))
    (folder := scratch / "free-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: free\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("[infercore]\nfree = benchmarks.free_engine\n")
    starts = range(0, len(script) - prompt_length, 61)
    return [tokenizer.decode(script[start : start + prompt_length - start % 8]) for start in starts]


def export_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE, "src", "plugins"], cwd=ROOT, capture_output=True, check=True)
    folder.mkdir()
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--release", type=Path, help=f"a checkout to compare with, in place of commit {RELEASE}")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--prompt", type=int, default=32, help="about how many tokens each prompt has")
    parser.add_argument("--tokens", type=int, default=256, help="how many each answer has")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the rows to measure")
    given = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        prompts, sent = prepare(scratch, given.prompt), 0
        trees = (given.release or export_release(scratch / "release")).resolve(), ROOT
        versions = [stack.enter_context(timers(tree, scratch, given.streams)) for tree in trees]

        def microseconds(route: str, controls: dict[str, Any], tokens: int) -> list[float]:
            """Give each version the same new work, and return its time for a token."""
            nonlocal sent
            numbers, sent = range(sent, sent + given.streams), sent + given.streams
            usual = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, **controls}
            work = [(f"{each}. {prompts[each % len(prompts)]}", usual | {"seed": each}) for each in numbers]
            results = [version[route](work) for version in versions]
            if any(count != tokens * len(work) for _, count in results):
                raise SystemExit(f"{route} gave the wrong number of tokens.")
            return [seconds / count * 1e6 for seconds, count in results]

        print(f"| {given.streams} streams, µs of CPU a token | Release | Now | Ratio | Target |\n|---|---|---|---|---|")
        for route in versions[0]:
            for name, controls in CONTROLS.items():
                if re.search(given.only, row := f"{route}, {name}") and ("chat" in route or "tools" not in controls):
                    microseconds(route, controls, 8)  # imports, templates and the like
                    runs = [microseconds(route, controls, given.tokens) for _ in range(given.runs)]
                    ratio = statistics.median(now / then for then, now in runs)
                    cells = " | ".join(spread(list(each), 1) for each in zip(*runs, strict=True))
                    print(f"| {row} | {cells} | {ratio:.2f} | {TARGET:.2f} |", flush=True)


if __name__ == "__main__":
    main()
