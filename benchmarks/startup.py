"""Times `infercore --help`, and `infercore run` up to its first token, with the conversion cached.

Run it from the repository's root, with nothing else running: python -m benchmarks.startup
"""

import argparse
import resource
import subprocess
import sys
import time

from benchmarks.figures import spread

COMMAND = [sys.executable, "-m", "infercore"]


def seconds_to_first_byte(*arguments: str) -> float:
    started = time.perf_counter()
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        elapsed = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        raise SystemExit(f"infercore {' '.join(arguments)} failed.")
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    run = [
        "run",
        "Why is the sky blue?",
        "--max-tokens",
        "64",
        "--model",
        options.model,
        "--quantize",
        options.quantize,
    ]
    conversion = seconds_to_first_byte(*run)
    print(f"The first start, with any download and conversion, s: {conversion:.1f}")
    print("--help, s:", spread([seconds_to_first_byte("--help") for _ in range(options.runs)], 2))
    print("First token, s:", spread([seconds_to_first_byte(*run) for _ in range(options.runs)], 2))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Peak resident memory of any of these runs, MB: {peak / 1e6:.0f}")


if __name__ == "__main__":
    main()
