"""Times the torch engine at its default precision against `transformers.generate` in float32, on the CPU.

Run it from the repository's root, with nothing else running: python -m benchmarks.torch_cpu
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import TypeAlias

from benchmarks.figures import spread

Generate: TypeAlias = Callable[[str, int], int]
"""Takes a prompt and a number of tokens, and returns how many it generated."""


@cache
def load_infercore(model: str, threads: int) -> Generate:
    from infercore import LLM, SamplingParams

    llm = LLM(model, engine="torch", device="cpu", threads=threads)

    def generate(prompt: str, count: int) -> int:
        return len(llm.generate(prompt, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True))[0].tokens)

    return generate


@cache
def load_transformers(model: str, threads: int) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    def generate(prompt: str, count: int) -> int:
        inputs = tokenizer(prompt, return_tensors="pt")
        with torch.inference_mode():
            output = network.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)
        return len(output[0]) - len(inputs["input_ids"][0])

    return generate


def speed(load: Callable[[str, int], Generate], options: argparse.Namespace, run: int) -> float:
    generate = load(options.model, options.threads)
    prompt = f"{run}. Write a long story about a lighthouse keeper."  # no run can reuse a prefix
    started = time.perf_counter()
    return generate(prompt, options.tokens if run else 8) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=9)
    options = parser.parse_args()
    # A process each: in one, OpenMP would count more threads than cores, and let them sleep between operations.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as first, ProcessPoolExecutor(1, context) as second:
        sides = (first, load_infercore), (second, load_transformers)
        _, *pairs = (  # the first run warms up
            [process.submit(speed, load, options, run).result() for process, load in sides]
            for run in range(options.runs + 1)
        )
    columns = [spread(list(speeds), 1) for speeds in zip(*pairs, strict=True)] + [spread([a / b for a, b in pairs], 2)]
    print("| infercore, tokens/s | transformers, tokens/s | Ratio |\n|---|---|---|")
    print(f"| {' | '.join(columns)} |")


if __name__ == "__main__":
    main()
