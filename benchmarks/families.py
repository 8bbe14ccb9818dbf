"""Times the native engine against llama.cpp at its best setting, on GGUF files of gpt-oss and Gemma 4 shapes.

Run it from the repository's root, with nothing else running: python -m benchmarks.families

The shapes have the published sizes, but fewer layers and random weights. Both programs read the same file.
"""

import argparse
import os
from itertools import product
from pathlib import Path

from benchmarks import llama_bench, llama_cpp
from benchmarks.llama_bench import Timing
from benchmarks.llama_cpp import Peer
from infercore import LLM, SamplingParams

# Each one's type of file, and the length of its prompt. An MoE needs a longer one to give each expert several tokens.
SHAPES = {
    "gpt-oss-20b-4-layers": ("MXFP4", 256),
    "gemma-4-e2b-20-layers": ("Q4_K_M", 128),
    "gemma-4-26b-a4b-6-layers": ("Q4_K_M", 256),
    "gemma-4-31b-6-layers": ("Q4_K_M", 128),
}
TARGET = 1.0


def require_varied(llm: LLM, timing: Timing) -> None:
    """`llama-bench` decodes random tokens. If ours repeated, the same experts would stay in the CPU's cache."""
    (answer,) = llm.generate([1000], SamplingParams(max_tokens=timing.new_tokens, temperature=0, ignore_eos=True))
    if (distinct := len(set(answer.tokens))) < 0.9 * timing.new_tokens:
        raise SystemExit(
            f"Only {distinct} of {timing.new_tokens} decoded tokens differ, so the timing would be unfair."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--prompt-tokens", type=int, help="by default 256 for an MoE, and 128 for the others")
    llama_bench.add_options(parser)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["INFERCORE_CACHE_DIR"] = str(options.work / "infercore")
    programs = llama_cpp.build(options.work)
    llama_bench.print_heading("Shape")
    for name in options.shapes:
        kind, prompt_tokens = SHAPES[name]
        gguf = llama_cpp.random_file(programs, Path(__file__).with_name("shapes") / name, kind, options.work)
        timing = Timing(options.prompt_tokens or prompt_tokens, options.new_tokens, options.threads, options.runs)
        peers = [Peer(programs, gguf, kind, *setting) for setting in product((True, False), ("on", "off"))]
        context = max(timing.prompt_tokens, timing.new_tokens) + 1
        with LLM(gguf, engine="native", threads=options.threads, max_context=context, speculate=False) as llm:
            require_varied(llm, timing)
            llama_bench.compare(llm, peers, timing, name, dict.fromkeys(llama_bench.WORKS, TARGET))


if __name__ == "__main__":
    main()
