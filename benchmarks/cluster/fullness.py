"""Measures how full the pipeline stays, on a dummy model whose layers only sleep.

Run it from the repository's root, with nothing else running: python -m benchmarks.cluster.fullness
"""

import argparse
import os
from contextlib import ExitStack

from benchmarks.figures import spread
from benchmarks.servers import INFERCORE, decode_speed, node, server
from infercore.cluster.net.trust import VARIABLE, new_token

LAYERS = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", choices=[2, 4, 8, 16, 32], default=[2, 4, 8, 16])
    parser.add_argument("--delay", type=float, default=0.005, help="seconds a layer")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    os.environ[VARIABLE] = new_token()
    dummy = ("--engine", "dummy", "--engine-option", f"delay={options.delay}")
    print("| Nodes | A stage's step, ms | Tokens/s | Full, % |\n|---|---|---|---|")
    for count in options.nodes:
        with ExitStack() as stack:
            peers = [word for _ in range(count - 1) for word in ("--peer", stack.enter_context(node(*dummy)).address)]
            split = ",".join([str(LAYERS // count)] * count)
            serve = (*INFERCORE, "serve", "--model", "dummy-deep", *dummy, *peers, "--split", split, "--no-speculate")
            client = stack.enter_context(server(*serve))
            speeds = [decode_speed([client] * count, run, options.tokens) for run in range(options.runs)]
        step = options.delay * LAYERS / count  # with a stream for each stage, a full pipeline gives a token a step
        full = [100 * speed * step for speed in speeds]
        print(f"| {count} | {1000 * step:g} | {spread(speeds, 1)} | {spread(full, 0)} |", flush=True)


if __name__ == "__main__":
    main()
