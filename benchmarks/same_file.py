"""Runs one GGUF file on the native engine and on llama.cpp, at llama.cpp's best setting for each kind of work.

Run it from the repository's root, with nothing else running: python -m benchmarks.same_file
"""

import argparse
import time
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks import llama_cpp
from benchmarks.compare import perplexity
from benchmarks.compare.contest import CONTEXT, Contest, print_row
from benchmarks.compare.workloads import Workloads
from benchmarks.llama_cpp import Peer
from benchmarks.servers import INFERCORE, STORY, Client, memory_for, server, stream
from infercore.plugins import Registry

PARTS = ("single", "memory", "streams", "start", "perplexity")
PERPLEXITY_TYPES = ("Q4_K_M", "IQ4_XS", "Q8_0")

_IDLE_S = 4  # in a virtual machine, memory that the last server has just freed is quicker to take
_START_SETTINGS = [f"--load-mode {mode} --no-repack --no-warmup" for mode in ("mmap", "none")]


@dataclass(frozen=True)
class Match:
    """Each of `PARTS` is a method that prints its rows."""

    options: argparse.Namespace
    programs: Path
    gguf: Path
    work: Workloads
    contest: Contest

    def single(self) -> None:
        with self._ours() as ours:
            self.contest.run(self.work.decode, ours, 2 * self.options.runs + 1)
            self.contest.run(self.work.prefill, ours, self.options.runs)

    def memory(self) -> None:
        """llama.cpp fills its whole cache as it starts, and we after a long prompt."""
        with self._ours("--memory", memory_for(str(self.gguf), "native", None, CONTEXT)) as ours:
            self.work.long(ours, 0)
            self.contest.run(lambda client, run: {"Peak memory, MiB": client.peak_mib()}, ours, 1)

    def streams(self) -> None:
        with self._ours(sequences=8) as ours:
            replace(self.contest, sequences=8).run(self.work.streams, ours, self.options.runs)

    def start(self) -> None:
        """The file is in the system's cache. Every setting runs in every round."""
        _seconds_to_first_token(self._ours())
        ours, theirs = [], defaultdict[str, list[float]](list)
        for _ in range(2 * self.options.runs + 1):
            ours.append(_seconds_to_first_token(self._ours()))
            for setting, huge_pages in product(_START_SETTINGS, (True, False)):
                seconds = _seconds_to_first_token(self._theirs(setting, huge_pages=huge_pages))
                theirs[setting + ", with huge pages" * huge_pages].append(seconds)
        best = min(theirs, key=lambda setting: median(theirs[setting]))
        print_row("First token after a start, s", ours, theirs[best], best, 2)

    def perplexity(self) -> None:
        threads = self.options.threads
        for kind, gguf in llama_cpp.quantized(
            self.programs, self.options.model, PERPLEXITY_TYPES, self.options.work
        ).items():
            ours, theirs = (
                perplexity.ours(str(gguf), "native", None, threads),
                perplexity.theirs(self.programs, gguf, threads),
            )
            print_row(f"Perplexity at {kind}", [ours], [theirs], digits=4)

    def _ours(self, *further: object, sequences: int = 1) -> AbstractContextManager[Client]:
        sizes = "--threads", self.options.threads, "--max-context", CONTEXT, "--max-sequences", sequences
        return server(
            *INFERCORE, "serve", "--model", self.gguf, "--engine", "native", "--no-speculate", *sizes, *further
        )

    def _theirs(self, setting: str, *, huge_pages: bool) -> AbstractContextManager[Client]:
        sizes = "--threads", self.options.threads, "--ctx-size", CONTEXT, "--parallel", 1, "--cache-ram", 0
        program = *llama_cpp.HUGE_PAGES * huge_pages, self.programs / "llama-server"
        return server(*program, "--model", self.gguf, *sizes, *setting.split())


def _seconds_to_first_token(starting: AbstractContextManager[Client]) -> float:
    time.sleep(_IDLE_S)
    with starting as client:
        return stream(client, STORY.format(1), 1).arrivals[0] - client.started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="of the SmolLM2 family")
    parser.add_argument("--type", default="Q4_K_M", help="of the file that is timed")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="short workloads get twice as many, and one more")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the build and the GGUF files")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    programs = llama_cpp.build(options.work)
    (gguf,) = llama_cpp.quantized(programs, options.model, [options.type], options.work).values()
    work = Workloads.of(Registry.installed().checkpoint(str(gguf)))
    peers = [Peer(programs, gguf, options.type, repacks) for repacks in (True, False)]
    contest = Contest(options.type, peers, options.threads)
    print("| Work | infercore | llama.cpp | Ratio | Its settings |\n|---|---|---|---|---|")
    for part in options.parts:
        getattr(Match(options, programs, gguf, work, contest), part)()


if __name__ == "__main__":
    main()
