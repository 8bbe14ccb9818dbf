"""Measures what `--kv-cache int8` does to perplexity, to memory, and to decoding after a long prompt.

Run it from the repository's root, with nothing else running: python -m benchmarks.kv_cache

SmolLM2's context is too short for the timing, which has Llama-3.2-1B's shape and random weights.
"""

import argparse
import asyncio
import random
from pathlib import Path
from typing import Any

from benchmarks.compare import perplexity
from benchmarks.compare.contest import print_row
from benchmarks.llama_bench import seconds_to_answer
from infercore import LLM
from infercore.llm import EngineFactory

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B")]
SHAPE = Path(__file__).with_name("shapes") / "llama-3.2-1b"
CACHES = ("int8", None)

_NEW_TOKENS = 32


def decode_speed(llm: LLM, prompt: list[int]) -> float:
    """After the first time, the prompt is cached but for its last token."""
    return _NEW_TOKENS / seconds_to_answer(llm, prompt, _NEW_TOKENS)


def token_bytes(**settings: Any) -> float:
    return sum(layer.token_bytes for layer in asyncio.run(EngineFactory(SHAPE, **settings).estimate()).layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, help="for the perplexity")
    parser.add_argument("--prompt-tokens", type=int, default=16_000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    print("| Work | int8 | float16 | Ratio | |\n|---|---|---|---|---|")
    for model in options.models:
        narrow, wide = ([perplexity.ours(model, "native", "int8", options.threads, each)] for each in CACHES)
        print_row(f"Perplexity of {model}", narrow, wide, digits=4)
    settings: dict[str, Any] = {"engine": "native", "random_weights": True, "threads": options.threads}
    settings |= {"max_context": options.prompt_tokens + _NEW_TOKENS, "max_sequences": 1, "speculate": False}
    narrow, wide = ([token_bytes(kv_cache=each, **settings)] for each in CACHES)
    print_row("Bytes a token", narrow, wide, digits=0)
    prompt = random.choices(range(100_000), k=options.prompt_tokens)
    with LLM(SHAPE, kv_cache="int8", **settings) as first, LLM(SHAPE, **settings) as second:
        speeds = [[decode_speed(llm, prompt) for llm in (first, second)] for _ in range(1 + options.runs)]
    narrow, wide = (list(each[1:]) for each in zip(*speeds, strict=True))
    print_row(f"Decode after {options.prompt_tokens:,} tokens, tokens/s", narrow, wide)


if __name__ == "__main__":
    main()
