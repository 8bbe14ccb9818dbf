"""Measures how far each lower precision moves a text's log-probabilities from float32's.

Run it from the repository's root: python -m benchmarks.quality
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from infercore import LLM, SamplingParams
from infercore.contract import Array

PASSAGE_CHARACTERS = 2000
PRECISIONS = [(engine, "quantize", value) for engine in ("native", "onnx", "torch") for value in ("int8", "int4")]
PRECISIONS += [("torch", "dtype", "bfloat16")]


def logprobs(model: str, passages: list[str], **options: str) -> Array:
    with LLM(model, **options) as llm:
        results = llm.generate(passages, SamplingParams(max_tokens=0, prompt_logprobs=0))
    return np.array([score.logprob for result in results for score in result.prompt_logprobs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, the start of Python's reference on special methods")
    options = parser.parse_args()
    text = options.text.read_text("utf-8-sig") if options.text else topics["specialnames"][:12_000]
    passages = [text[start : start + PASSAGE_CHARACTERS] for start in range(0, len(text), PASSAGE_CHARACTERS)]
    exact = logprobs(options.model, passages, engine="onnx", quantize="none")
    print(f"{len(exact)} tokens, with a perplexity of {np.exp(-exact.mean()):.2f} in float32.\n")
    print("| Engine | Precision | Perplexity over float32's | Mean error | 99th percentile |\n|---|---|---|---|---|")
    for engine, setting, value in PRECISIONS:
        change = logprobs(options.model, passages, engine=engine, **{setting: value}) - exact
        errors = np.abs(change)
        figures = f"{np.exp(-change.mean()):.3f} | {errors.mean():.3f} | {np.quantile(errors, 0.99):.2f}"
        print(f"| {engine} | {value} | {figures} |")


if __name__ == "__main__":
    main()
