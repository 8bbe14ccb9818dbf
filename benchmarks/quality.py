"""Measures how far int8 and int4 move a text's log-probabilities from float32's.

Run it from the repository's root: python -m benchmarks.quality
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from infercore import LLM, SamplingParams
from infercore.contract import Array

PASSAGE_CHARACTERS = 2000


def logprobs(model: str, quantize: str, passages: list[str]) -> Array:
    with LLM(model, engine="onnx", quantize=quantize) as llm:
        results = llm.generate(passages, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([score.logprob for result in results for score in result.prompt_logprobs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the start of Python's reference on special methods")
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else topics["specialnames"][:12_000]
    passages = [text[start : start + PASSAGE_CHARACTERS] for start in range(0, len(text), PASSAGE_CHARACTERS)]
    exact = logprobs(options.model, "none", passages)
    print(f"{len(exact)} tokens, with a perplexity of {np.exp(-exact.mean()):.2f} in float32.\n")
    print("| Precision | Perplexity over float32's | Mean error | 99th percentile |\n|---|---|---|---|")
    for quantize in ("int8", "int4"):
        change = logprobs(options.model, quantize, passages) - exact
        errors = np.abs(change)
        print(f"| {quantize} | {np.exp(-change.mean()):.3f} | {errors.mean():.3f} | {np.quantile(errors, 0.99):.2f} |")


if __name__ == "__main__":
    main()
