"""Times an `LLM` beside `llama-bench`.

Ours goes through the scheduler and samples. `llama-bench` does neither. Each of its settings is tried once, and the
best for each kind of work then alternates with ours.
"""

import argparse
import json
import random
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.figures import spread
from benchmarks.llama_cpp import Peer
from infercore import LLM, SamplingParams

WORKS = ("Prefill", "Decode")


@dataclass(frozen=True)
class Timing:
    """How much to time."""

    prompt_tokens: int
    new_tokens: int
    threads: int
    runs: int


def peer_speeds(peer: Peer, timing: Timing, *works: str) -> dict[str, float]:
    sizes = "-p", timing.prompt_tokens * ("Prefill" in works), "-n", timing.new_tokens * ("Decode" in works)
    settings = "--load-mode", "none", "--repack", int(peer.repacks), "--flash-attn", peer.flash_attention
    program = *llama_cpp.HUGE_PAGES, peer.programs / "llama-bench"
    command = *program, "-m", peer.gguf, *sizes, *settings, "-t", timing.threads, "-r", 1, "-o", "json"
    report = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    return {"Decode" if test["n_gen"] else "Prefill": test["avg_ts"] for test in json.loads(report)}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the build and all weights")


def print_heading(first: str) -> None:
    print(f"| {first} | Work | infercore, tokens/s | llama.cpp | Ratio | Target | Its settings, best first |")
    print("|---" * 7 + "|", flush=True)


def seconds_to_answer(llm: LLM, prompt: list[int], new_tokens: int) -> float:
    started = time.perf_counter()
    llm.generate(prompt, SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True))
    return time.perf_counter() - started


def our_speed(llm: LLM, timing: Timing, work: str) -> float:
    """Every prompt is new. Decoding starts from one token, as theirs does."""
    prompt_tokens, new_tokens = (timing.prompt_tokens, 1) if work == "Prefill" else (1, timing.new_tokens)
    prompt = random.choices(range(100_000), k=prompt_tokens)
    return max(prompt_tokens, new_tokens) / seconds_to_answer(llm, prompt, new_tokens)


def compare(llm: LLM, peers: list[Peer], timing: Timing, label: str, targets: dict[str, float]) -> None:
    """Print a row for each of `WORKS`. Its target is the least ratio of our speed to theirs."""
    trials = {peer: peer_speeds(peer, timing, *WORKS) for peer in peers}
    for work, target in targets.items():
        tried = {peer: speeds[work] for peer, speeds in trials.items()}
        best = max(tried, key=tried.__getitem__)
        our_speed(llm, timing, work)  # warms up, as llama-bench does
        pairs = [(our_speed(llm, timing, work), peer_speeds(best, timing, work)[work]) for _ in range(timing.runs)]
        ours, theirs = (spread(list(speeds), 1) for speeds in zip(*pairs, strict=True))
        ratios = [mine / other for mine, other in pairs]
        verdict = f"{target}, {'met' if statistics.median(ratios) >= target else 'MISSED'}"
        settings = "; ".join(f"{peer}: {tried[peer]:.1f}" for peer in sorted(tried, key=tried.__getitem__)[::-1])
        print(f"| {label} | {work} | {ours} | {theirs} | {spread(ratios, 2)} | {verdict} | {settings} |", flush=True)
