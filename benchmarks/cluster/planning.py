"""Times the strategies on 64 unlike machines, for a model of the size of Llama-3.1-405B at int8.

Run it from the repository's root, with nothing else running: python -m benchmarks.cluster.planning
"""

import random
import time
from itertools import permutations

from benchmarks.figures import spread
from infercore.contract import Costs
from infercore.partitioning import Link, Machine, Problem
from infercore.partitioning.solving import solve
from infercore.partitioning.strategies import BUILT_IN

MACHINES, CLUSTERS, CONTEXT = 64, 9, 8192
COSTS = Costs(layer_bytes=3_400_000_000, head_bytes=2_200_000_000, first_bytes=2_200_000_000, cache_bytes=4096)


def random_cluster(seed: int) -> Problem:
    dice = random.Random(seed)
    machines = [
        Machine(name=str(index), memory=dice.randint(6, 32) * 2**30, bandwidth=dice.uniform(2e10, 8e11), costs=COSTS)
        for index in range(MACHINES)
    ]
    links = {pair: Link(dice.uniform(2e-4, 5e-3), dice.uniform(1e7, 1e9)) for pair in permutations(range(MACHINES), 2)}
    return Problem(n_layers=126, machines=machines, links=links, cache_tokens=2048, activation_bytes=4 * 16_384)


def main() -> None:
    print("| Strategy | Seconds |\n|---|---|")
    for strategy in BUILT_IN:
        seconds = []
        for problem in map(random_cluster, range(CLUSTERS)):
            started = time.perf_counter()
            if solve(problem, strategy, (4 * CONTEXT, CONTEXT)) is None:  # as a head calls it
                raise SystemExit("The model did not fit.")
            seconds.append(time.perf_counter() - started)
        print(f"| {strategy.name} | {spread(seconds, 2)} |")


if __name__ == "__main__":
    main()
