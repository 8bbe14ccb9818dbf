"""Times a long prompt's first token with no prefix cache on disk, while it is being saved, and after a restart.

Run it from the repository's root, with nothing else running: python -m benchmarks.restart
"""

import argparse
import os
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, STORY, Answer, server, stream

_NEW_TOKENS = 32
_THINGS = ("lamp", "boat", "rope", "bell", "chart", "kettle", "ladder", "window")


def answer_of_a_new_server(tokens: int, *options: object) -> Answer:
    """The server first answers a short prompt, so that no figure includes its warming up. It ends by SIGTERM."""
    draw = random.Random(0)
    log = " ".join(f"On day {day} the keeper mended the {draw.choice(_THINGS)}." for day in range(tokens // 8))
    with server(*INFERCORE, "serve", *options) as client:
        prompt = client.post("/tokenize", json={"prompt": log}).raise_for_status().json()["tokens"][:tokens]
        if len(prompt) != tokens:
            raise SystemExit(f"The prompt has {len(prompt)} tokens, not {tokens}.")
        stream(client, STORY.format(1), 4)
        answer = stream(client, prompt, _NEW_TOKENS)
        (process := psutil.Process(client.pid)).terminate()
        process.wait()
    return answer


def leave_the_page_cache(files: list[Path]) -> None:
    """So that they are read from the disk, as after a reboot. Only Linux can."""
    for path in files if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(engine: str, options: argparse.Namespace) -> None:
    plain = ["--model", options.model, "--engine", engine]
    runs = []
    for _ in range(options.runs):
        with TemporaryDirectory(dir=options.work) as folder:
            cold = answer_of_a_new_server(options.tokens, *plain)
            saving = answer_of_a_new_server(options.tokens, *plain, "--prefix-cache-dir", folder)
            leave_the_page_cache(files := list(Path(folder).glob("*/*")))
            size = sum(path.stat().st_size for path in files)
            runs.append((cold, saving, answer_of_a_new_server(options.tokens, *plain, "--prefix-cache-dir", folder)))
    print(f"{engine}, with {size / 1e6:.0f} MB on disk. Seconds to the first token of {options.tokens}:")
    for label, answers in zip(("cold", "cold, while saving", "restored"), zip(*runs, strict=True), strict=True):
        print(f"  {label}: {spread([each.wait for each in answers], 2)}")
    print("  times sooner than cold:", spread([cold.wait / restored.wait for cold, _, restored in runs], 0))
    same = sum(cold.text == saving.text == restored.text for cold, saving, restored in runs)
    print(f"  runs with the same {_NEW_TOKENS} greedy tokens: {same} of {len(runs)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--engines", nargs="+", default=["native", "torch"])
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="on the disk to be measured")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for engine in options.engines:
        measure(engine, options)


if __name__ == "__main__":
    main()
