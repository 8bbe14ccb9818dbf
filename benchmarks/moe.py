"""Times the native engine at int4 against llama.cpp's best 4-bit type and setting, on 6 layers of Qwen3-30B-A3B.

Run it from the repository's root, with nothing else running: python -m benchmarks.moe

The weights are random, and drawn alike for each file, so that positions spread over the experts. The files take 15 GB.
"""

import argparse
import os
from itertools import product
from pathlib import Path

from benchmarks import llama_bench, llama_cpp
from benchmarks.families import require_varied
from benchmarks.llama_bench import Timing
from benchmarks.llama_cpp import Peer
from infercore import LLM

SHAPE = Path(__file__).with_name("shapes") / "qwen3-30b-a3b-6-layers"
PEER_TYPES = ("Q4_0", "Q4_K_M")
TARGETS = {"Prefill": 2.0, "Decode": 1.2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    llama_bench.add_options(parser)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["INFERCORE_CACHE_DIR"] = str(options.work / "infercore")
    timing = Timing(options.prompt_tokens, options.new_tokens, options.threads, options.runs)
    programs = llama_cpp.build(options.work)
    files = {kind: llama_cpp.random_file(programs, SHAPE, kind, options.work) for kind in ("F16", *PEER_TYPES)}
    settings = product(PEER_TYPES, (True, False), ("on", "off"))
    peers = [Peer(programs, files[kind], kind, repacks, flash) for kind, repacks, flash in settings]
    llama_bench.print_heading("Shape")
    with LLM(files["F16"], engine="native", quantize="int4", threads=options.threads, speculate=False) as llm:
        require_varied(llm, timing)
        llama_bench.compare(llm, peers, timing, SHAPE.name, TARGETS)


if __name__ == "__main__":
    main()
