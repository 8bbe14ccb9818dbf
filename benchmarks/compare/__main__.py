"""Drives infercore and llama.cpp through one HTTP client, in alternating runs, and prints medians, ranges and ratios.

Run it from the repository's root, with nothing else running: python -m benchmarks.compare
"""

import argparse
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

from benchmarks import llama_cpp
from benchmarks.compare import perplexity
from benchmarks.compare.contest import CONTEXT, Contest, Workload, print_row, take_turns
from benchmarks.compare.workloads import Workloads
from benchmarks.llama_cpp import Peer
from benchmarks.servers import INFERCORE, Client, node, server
from infercore import LLM
from infercore.models import Checkpoint

PEER_TYPES = {"int8": ("Q8_0",), "int4": ("Q4_K_M", "Q4_0", "IQ4_XS")}
PARTS = ("decode", "prefill", "long", "streams", "chats", "speculation", "draft", "nodes", "perplexity")

_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_exact_perplexity = cache(perplexity.ours)


@dataclass(frozen=True)
class Match:
    """One model at one precision. Each of `PARTS` is a method that prints its rows."""

    options: argparse.Namespace
    contest: Contest
    model: str
    precision: str
    work: Workloads

    def decode(self) -> None:
        self._against_peers(self.work.decode, 2 * self.options.runs + 1)

    def prefill(self) -> None:
        self._against_peers(self.work.prefill, self.options.runs)

    def long(self) -> None:
        self._against_peers(self.work.long, self.options.long_runs)

    def streams(self) -> None:
        self._against_peers(self.work.streams, self.options.runs, sequences=8)

    def chats(self) -> None:
        self._against_peers(self.work.chats, self.options.runs, sequences=8)

    def speculation(self) -> None:
        lookup = "--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3, "--spec-ngram-simple-size-m", 15
        with self._ours() as ours, self._ours("--no-speculate") as plain:
            replace(self.contest, further=(*self.contest.further, *lookup)).run(self.work.edit, ours, self.options.runs)
            self._against_plain(self.work.edit, [ours, plain], self.options.runs)
            self._against_plain(self.work.invent, [ours, plain], 2 * self.options.runs + 1)

    def draft(self) -> None:
        with self._ours("--draft-model", _DRAFT_MODEL) as ours, self._ours("--no-speculate") as plain:
            self._against_plain(self.work.decode, [ours, plain], self.options.runs, ", with a draft model")

    def nodes(self) -> None:
        layers = Checkpoint(self.model).spec.n_layers
        own = "--engine", self.options.engine, "--threads", max(self.options.threads // 2, 1)
        head = *own, "--split", f"{layers - layers // 2},{layers // 2}", "--peer"
        with (
            node(*own, "--model", self.model) as first,
            node(*own, "--model", self.model) as second,
            self._ours(*head, first.address) as ours,
            self._ours(*head, second.address, "--no-speculate") as plain,
        ):
            self._against_plain(self.work.edit, [ours, plain], self.options.runs, ", on two nodes")

    def perplexity(self) -> None:
        model, engine, threads = self.model, self.options.engine, self.options.threads
        name, ours = f"{self.contest.label}: Perplexity", [perplexity.ours(model, engine, self.precision, threads)]
        for peer in (each for each in self.contest.peers if not each.repacks):
            print_row(name, ours, [perplexity.theirs(peer.programs, peer.gguf, threads)], peer.kind, 3)
        print_row(name, ours, [_exact_perplexity(model, engine, "none", threads)], "Our float32", 3)

    def _ours(self, *further: object, sequences: int = 1) -> AbstractContextManager[Client]:
        model = "--model", self.model, "--engine", self.options.engine, "--quantize", self.precision
        sizes = "--threads", self.options.threads, "--max-context", CONTEXT, "--max-sequences", sequences
        kernels = ("--engine-option", "instructions=avx2") * self.options.avx2
        return server(*INFERCORE, "serve", *model, *sizes, *kernels, *further)

    def _against_peers(self, workload: Workload, runs: int, sequences: int = 1) -> None:
        with self._ours("--no-speculate", sequences=sequences) as ours:
            replace(self.contest, sequences=sequences).run(workload, ours, runs)

    def _against_plain(self, workload: Workload, clients: Sequence[Client], runs: int, remark: str = "") -> None:
        ours, plain = take_turns(workload, clients, runs)
        for name in ours[0]:
            label = f"{self.contest.label}: {name}{remark}"
            print_row(label, [run[name] for run in ours], [run[name] for run in plain], "Our --no-speculate")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-1.7B-Instruct"], help="of that family")
    parser.add_argument("--quantize", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--types", nargs="+", help="llama.cpp's, in place of all the usual ones of that precision")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--engine", default="native")
    parser.add_argument("--avx2", action="store_true", help="hold both programs to AVX2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="short workloads get twice as many, and one more")
    parser.add_argument("--long-runs", type=int, default=3, help="for the prompts of 4,000 tokens")
    parser.add_argument("--peer-options", default="", help="further options for llama-server, as one argument")
    parser.add_argument("--llama-cpp", type=Path, help="the bin folder of a native build; by default one is built")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the build and the GGUF files")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    programs = options.llama_cpp or llama_cpp.build(options.work, only_avx2=options.avx2)
    print("| Work | infercore | The other | Ratio | Its settings, best first |\n|---|---|---|---|---|")
    for model in options.models:
        work = Workloads.of(Checkpoint(model))
        for precision in options.quantize:
            LLM(model, engine=options.engine, quantize=precision).close()  # so that no server has to convert it
            files = llama_cpp.quantized(programs, model, options.types or PEER_TYPES[precision], options.work)
            peers = [Peer(programs, files[kind], kind, repacks) for kind, repacks in product(files, (True, False))]
            label = f"{model.rpartition('/')[2]} {precision}"
            contest = Contest(label, peers, options.threads, further=options.peer_options.split())
            for part in options.parts:
                getattr(Match(options, contest, model, precision, work), part)()


if __name__ == "__main__":
    main()
