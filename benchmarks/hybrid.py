"""Times the native engine against llama.cpp at its best setting, on a Qwen3.5 shape with random weights.

Run it from the repository's root, with nothing else running: python -m benchmarks.hybrid
"""

import argparse
import json
import os
from itertools import product
from pathlib import Path

from benchmarks import llama_bench, llama_cpp
from benchmarks.llama_bench import Timing
from benchmarks.llama_cpp import Peer
from infercore import LLM

SHAPE = Path(__file__).with_name("shapes") / "qwen3.5-2b"
PEER_TYPES = {"int8": ("Q8_0",), "int4": ("Q4_0", "Q4_K_M")}
TARGET = 1.1


def write_shape(work: Path, layers: int | None) -> Path:
    config = json.loads((SHAPE / "config.json").read_bytes())
    config["num_hidden_layers"] = layers = layers or config["num_hidden_layers"]
    (folder := work / f"{SHAPE.name}-{layers}").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a quick look")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    llama_bench.add_options(parser)
    options = parser.parse_args()
    timing = Timing(options.prompt_tokens, options.new_tokens, options.threads, options.runs)
    model = write_shape(options.work, options.layers)
    os.environ["INFERCORE_CACHE_DIR"] = str(options.work / "infercore")
    programs, kinds = llama_cpp.build(options.work), [kind for each in options.quantize for kind in PEER_TYPES[each]]
    files = llama_cpp.quantized_shape(programs, model, kinds)
    llama_bench.print_heading("Precision")
    for precision in options.quantize:
        peers = [Peer(programs, files[kind], kind, on) for kind, on in product(PEER_TYPES[precision], (True, False))]
        with LLM(
            model, engine="native", quantize=precision, threads=options.threads, random_weights=True, speculate=False
        ) as llm:
            llama_bench.compare(llm, peers, timing, precision, dict.fromkeys(llama_bench.WORKS, TARGET))


if __name__ == "__main__":
    main()
