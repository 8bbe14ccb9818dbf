"""Measures what a group's rounding of its exchanges costs, as the divergence of its logits from those of float32.

Run it from the repository's root: python -m benchmarks.cluster.rounding
"""

import argparse
import asyncio
from importlib import import_module
from unittest.mock import patch

import numpy as np

from benchmarks.compare.workloads import TEXT
from infercore.contract import Array
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore.testing.rig import rigged

TOKENS, CHUNK = 1024, 128


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    normalised: Array = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return normalised


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    factories = {
        name: EngineFactory(model, engine="native", quantize=name, threads=1, max_context=TOKENS + 1)
        for name in ("none", "int8", "int4")
    }
    tokens = asyncio.run(Checkpoint(model).tokenizer.encode(TEXT))[:TOKENS]
    pieces = [tokens[start : start + CHUNK] for start in range(0, TOKENS, CHUNK)]

    def alone(factory: EngineFactory) -> Array:
        with rigged(factory, factory.whole) as rig:
            return np.concatenate([rig.infer("a", piece) for piece in pieces])

    exact = log_probabilities(alone(factories.pop("none")))

    def divergence(logits: Array) -> str:
        return f"{(np.exp(exact) * (exact - log_probabilities(logits))).sum(1).mean():.4f}"

    print("| Weights | One machine | Two, in 32 bits | In 16 | In 8 |\n|---|---|---|---|---|")
    for name, factory in factories.items():
        cells = [name, divergence(alone(factory))]
        for bits in (32, 16, 8):
            with patch.dict("infercore_native.engine._EXCHANGE_BITS", {int(name[3:]): bits}):
                cells.append(divergence(import_module("tests.support.groups").group_logits(factory, (1, 1), pieces)))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
