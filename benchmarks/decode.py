"""Times one stream's decoding through the HTTP APIs of infercore and llama.cpp, in alternating runs.

Run it from the repository's root, with nothing else running: python -m benchmarks.decode
"""

import argparse
from pathlib import Path

import httpx

from benchmarks import llama_cpp
from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, decode_speed, server

PEER_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="one of the SmolLM2 models")
    parser.add_argument("--quantize", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=11)
    parser.add_argument("--llama-cpp", type=Path, help="the bin folder of a native build; by default one is built")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="for the build and the GGUF files")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    programs = options.llama_cpp or llama_cpp.build(options.work)
    print("| Precision | infercore, tokens/s | llama.cpp, tokens/s | Ratio |\n|---|---|---|---|")
    for precision in options.quantize:
        gguf = llama_cpp.quantized(programs, options.model, PEER_TYPES[precision], options.work)
        ours = [*INFERCORE, "serve", "--engine", "onnx", "--quantize", precision]
        with (
            server(*ours, "--model", options.model, "--threads", options.threads) as infercore,
            server(programs / "llama-server", "--model", gguf, "--threads", options.threads, "--parallel", 1) as peer,
        ):
            speeds: dict[httpx.Client, list[float]] = {infercore: [], peer: []}
            for run in range(options.runs + 1):
                for client in (infercore, peer) if run % 2 else (peer, infercore):
                    speeds[client].append(decode_speed([client], run, options.tokens))
        mine, theirs = speeds[infercore][1:], speeds[peer][1:]  # the first run warms up
        ratios = [a / b for a, b in zip(mine, theirs, strict=True)]
        cells = f"{precision} against {PEER_TYPES[precision]}", spread(mine, 1), spread(theirs, 1), spread(ratios, 2)
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
