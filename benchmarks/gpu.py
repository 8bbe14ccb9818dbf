"""Checks the torch engine on a GPU, and times it against the GPU's limits. It downloads nothing.

Run it from the repository's root, with nothing else running: python -m benchmarks.gpu
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from infercore import LLM, SamplingParams
from infercore.contract import Array
from infercore.models import Checkpoint
from infercore_torch.devices import return_unused_memory
from infercore_torch.paged.graphs import Recorder

SHAPES = Path(__file__).with_name("shapes")
LIMIT, PRODUCTS = "the limit", "the products alone"
# A lower precision may err this many times as much as torch's own kernels do with the same weights.
ALLOWED_EXCESS = 1.25


def run_tests(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "plugins/infer_torch", "tests/engine", "--device", device]
    return subprocess.run(command, check=False).returncode == 0


def check_precisions(model: str, device: str) -> bool:
    """Score prompts, and answers as they are decoded, against float32 on torch's own operators."""
    shared: dict[str, Any] = {"engine": "torch", "max_context": 256, "max_sequences": 4, "random_weights": True}
    plain = {"device": device, "engine_options": {"kernels": "torch"}}
    chance, vocabulary = random.Random(0), Checkpoint(model, random_weights=True).spec.vocab_size
    prompts = [chance.choices(range(vocabulary), k=length) for length in (5, 40, 130)]

    def run(texts: list[list[int]], new_tokens: int, **options: Any) -> tuple[list[list[int]], Array]:
        params = SamplingParams(max_tokens=new_tokens, seed=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
        with LLM(model, **shared, **options) as llm:
            results = llm.generate(texts, params)
        logprobs = [each.logprob for result in results for each in result.prompt_logprobs + result.logprobs]
        return [[*result.prompt_tokens, *result.tokens] for result in results], np.array(logprobs)

    print("\n| Precision | Mean error | Allowed | Passes |\n|---|---|---|---|")
    passed = True
    for dtype, quantize in [("float32", "none"), *(("bfloat16", each) for each in ("none", "int8", "int4"))]:
        texts, ours = run(prompts, 48, device=device, dtype=dtype, quantize=quantize)
        exact, allowed = run(texts, 0, dtype="float32", **plain)[1], 1e-3
        if dtype != "float32":
            peer = run(texts, 0, dtype=dtype, quantize=quantize, **(plain if quantize == "none" else {"device": "cpu"}))
            allowed = ALLOWED_EXCESS * float(np.abs(peer[1] - exact).mean())
        error = float(np.abs(ours - exact).mean())
        passed &= error <= allowed
        name = dtype if quantize == "none" else quantize
        print(f"| {name} | {error:.5f} | {allowed:.5f} | {'yes' if error <= allowed else 'NO'} |", flush=True)
    return passed


def bench(model: str, device: str, quantize: str, sequences: int) -> Any:
    options = f"--engine torch --device {device} --dtype bfloat16 --quantize {quantize} --concurrency {sequences}"
    options += " --prompt-tokens 128 --new-tokens 256 --random-weights --json"
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "infercore", "bench", "--model", model, *options.split()])
    )


def products_alone(model: str, device: str, sequences: int) -> float:
    """Tokens a second if a step were only its bfloat16 matrix products, in a graph on CUDA."""
    checkpoint = Checkpoint(model, random_weights=True)
    names = ["qkv", "attention_out", "mlp_in", "mlp_out"] * checkpoint.spec.n_layers + ["head"]
    matrices = [torch.randn(checkpoint.weights.shape(name), dtype=torch.bfloat16, device=device) for name in names]
    inputs = [torch.randn(sequences, matrix.shape[1], dtype=torch.bfloat16, device=device) for matrix in matrices]

    def step() -> Tensor:
        return list(map(torch.nn.functional.linear, inputs, matrices))[-1]

    replay = Recorder(torch.device(device)).record(step) if device == "cuda" else step
    replay()[0, 0].item()  # waits for the device
    started = time.perf_counter()
    results = [replay() for _ in range(50)]
    results[-1][0, 0].item()
    return len(results) * sequences / (time.perf_counter() - started)


def time_shapes(large: str, small: str, device: str) -> None:
    print("\n| Shape | Precision | Sequences | Tokens/s | Share | Target | Peak memory, GB |\n" + "|---" * 7 + "|")
    for model, quantize, sequences, bound, target in [
        (large, "none", 1, LIMIT, 0.75),
        (small, "none", 1, LIMIT, 0.5),
        (large, "none", 64, PRODUCTS, 0.6),
        (large, "int8", 1, LIMIT, None),
        (large, "int4", 1, LIMIT, None),
    ]:
        report = bench(model, device, quantize, sequences)
        (level,) = report["levels"]
        speed, share = level["decode_tokens_per_s"], level["share_of_limit"]
        if bound == PRODUCTS:
            share = speed / products_alone(model, device, sequences)
            return_unused_memory(torch.device(device))
        verdict = "" if target is None else f"{target:.0%}, {'met' if share >= target else 'MISSED'}"
        memory = (level["peak_device_bytes"] or level["peak_host_bytes"]) / 1e9
        cells = f"{Path(model).name} | {report['precision']} | {sequences} | {speed:,.0f} | {share:.0%} of {bound}"
        print(f"| {cells} | {verdict} | {memory:.1f} |", flush=True)
    print(f"\n{report['device_name'] or device}: a copy moves {report['copy_bytes_per_s'] / 1e9:,.0f} GB/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cuda", "mps", "cpu"], default="mps" if sys.platform == "darwin" else "cuda"
    )
    parser.add_argument("--large", default=str(SHAPES / "llama-3-8b"), help="it needs about 20 GB")
    parser.add_argument("--small", default=str(SHAPES / "llama-3.2-1b"))
    parser.add_argument("--only", choices=["tests", "precision", "speed"])
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} finds no CUDA device.")
    passed = options.only not in (None, "tests") or run_tests(options.device)
    if options.only in (None, "precision"):
        passed &= check_precisions(options.small, options.device)
    if options.only in (None, "speed"):
        time_shapes(options.large, options.small, options.device)
    if not passed:
        raise SystemExit("A check failed.")


if __name__ == "__main__":
    main()
