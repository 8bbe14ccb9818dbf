"""Finds llama.cpp's best type and setting for each figure of a workload, and lets it take turns with infercore."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import TypeAlias

from benchmarks import llama_cpp
from benchmarks.figures import spread
from benchmarks.llama_cpp import Peer
from benchmarks.servers import Client, server, stream

CONTEXT = 4096

Figures: TypeAlias = dict[str, float]
Workload: TypeAlias = Callable[[Client, int], Figures]

_SETTLE_S = 0.2  # a server's threads spin for a moment after an answer


def measure(workload: Workload, client: Client, run: int = 0) -> Figures:
    stream(client, "Warm up.", 4)
    time.sleep(_SETTLE_S)
    return workload(client, run)


def take_turns(workload: Workload, clients: Sequence[Client], runs: int) -> list[list[Figures]]:
    """Return each client's figures of each run."""
    results: dict[Client, list[Figures]] = {client: [] for client in clients}
    for run in range(runs):
        for client in clients[:: -1 if run % 2 else 1]:
            results[client].append(measure(workload, client, run))
    return list(results.values())


def print_row(name: str, ours: list[float], theirs: list[float], remark: str = "", digits: int = 1) -> None:
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    cells = name, spread(ours, digits), spread(theirs, digits), spread(ratios, max(digits, 2)), remark
    print(f"| {' | '.join(cells)} |", flush=True)


@dataclass(frozen=True)
class Contest:
    """Each of `peers` is tried once with flash attention, and the best for each figure also without."""

    label: str
    peers: Sequence[Peer]
    threads: int
    sequences: int = 1
    further: Sequence[object] = ()

    def serve(self, peer: Peer) -> AbstractContextManager[Client]:
        """With a mapped file it would hold repacked weights twice, and old prompts would count as its memory."""
        lean = "--load-mode", "none", "--cache-ram", 0
        sizes = "--threads", self.threads, "--ctx-size", CONTEXT, "--parallel", self.sequences
        setting = "--repack" if peer.repacks else "--no-repack", "--flash-attn", peer.flash_attention
        program = *llama_cpp.HUGE_PAGES, peer.programs / "llama-server", "--model", peer.gguf
        return server(*program, *sizes, *lean, *setting, *self.further)

    def run(self, workload: Workload, ours: Client, runs: int) -> None:
        """Print a row for each of the workload's figures."""
        tried = {peer: self._try(workload, peer) for peer in (replace(p, flash_attention="on") for p in self.peers)}
        names = list(next(iter(tried.values())))
        for peer in {replace(_ranked(tried, name)[0], flash_attention="off") for name in names}:
            tried[peer] = self._try(workload, peer)
        best = list({_ranked(tried, name)[0] for name in names})
        with ExitStack() as stack:
            mine, *theirs = take_turns(workload, [ours, *(stack.enter_context(self.serve(p)) for p in best)], runs)
        for name in names:
            ranked = _ranked(tried, name)
            settings = "; ".join(f"{peer}: {tried[peer][name]:.1f}" for peer in ranked)
            figures = ([run[name] for run in each] for each in (mine, theirs[best.index(ranked[0])]))
            print_row(f"{self.label}: {name}", next(figures), next(figures), settings)

    def _try(self, workload: Workload, peer: Peer) -> Figures:
        with self.serve(peer) as client:
            return measure(workload, client)


def _ranked(tried: dict[Peer, Figures], name: str) -> list[Peer]:
    """The best first. A figure that is no speed is a time or a size."""
    return sorted(tried, key=lambda peer: tried[peer][name], reverse=name.endswith("tokens/s"))
