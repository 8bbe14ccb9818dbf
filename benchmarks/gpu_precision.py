"""The precision check of `benchmarks.gpu`: the torch engine's log-probabilities against float32's."""

import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from infercore import LLM, SamplingParams
from infercore.contract import Array
from infercore.engine.machine import default_threads
from infercore.models import Checkpoint

# A lower precision may err this many times as much as torch's own kernels do with the same weights.
ALLOWED_EXCESS = 1.25
ALLOWED_IN_FLOAT32 = 1e-3


def check_precisions(model: str, device: str, engine_options: dict[str, str]) -> bool:
    """Score prompts, and answers as they are decoded, against float32 on torch's own operators."""
    shared: dict[str, Any] = {"engine": "torch", "max_context": 256, "max_sequences": 4, "random_weights": True}
    plain: dict[str, Any] = {"device": device, "engine_options": {"kernels": "torch"}}
    on_cpu: dict[str, Any] = {"device": "cpu", "threads": max(default_threads() // 2, 1)}
    chance, vocabulary = random.Random(0), Checkpoint(model, random_weights=True).spec.vocab_size
    prompts = [chance.choices(range(vocabulary), k=length) for length in (5, 40, 130)]

    def run(texts: list[list[int]], new_tokens: int, **options: Any) -> tuple[list[list[int]], Array]:
        with LLM(model, **shared, **options) as llm:
            return _score(llm, texts, new_tokens)

    def judge(name: str, texts: list[list[int]], ours: Array, exact: Array, **peer: Any) -> bool:
        allowed = ALLOWED_EXCESS * _error(run(texts, 0, **peer)[1], exact) if peer else ALLOWED_IN_FLOAT32
        error = _error(ours, exact)
        print(f"| {name} | {error:.5f} | {allowed:.5f} | {'yes' if error <= allowed else 'NO'} |\n", end="", flush=True)
        return error <= allowed

    print("\n| Precision | Mean error | Allowed | Passes |\n|---|---|---|---|", flush=True)
    with LLM(model, dtype="float32", **shared, **plain) as reference, ThreadPoolExecutor(2) as pool:

        def decode(dtype: str, quantize: str) -> tuple[list[list[int]], Array, Array]:
            texts, ours = run(prompts, 48, device=device, dtype=dtype, quantize=quantize, engine_options=engine_options)
            return texts, ours, _score(reference, texts, 0)[1]

        passed = judge("float32", *decode("float32", "none"))
        # The quantised peers run on the CPU, while the device goes on.
        later = [
            pool.submit(judge, each, *decode("bfloat16", each), dtype="bfloat16", quantize=each, **on_cpu)
            for each in ("int8", "int4")
        ]
        passed &= judge("bfloat16", *decode("bfloat16", "none"), dtype="bfloat16", quantize="none", **plain)
    return all(each.result() for each in later) and passed


def _score(llm: LLM, texts: list[list[int]], new_tokens: int) -> tuple[list[list[int]], Array]:
    """Return the texts with their answers, and the log-probabilities of all their tokens."""
    params = SamplingParams(max_tokens=new_tokens, seed=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    results = llm.generate(texts, params)
    logprobs = [each.logprob for result in results for each in result.prompt_logprobs + result.logprobs]
    return [[*result.prompt_tokens, *result.tokens] for result in results], np.array(logprobs)


def _error(logprobs: Array, exact: Array) -> float:
    return float(np.abs(logprobs - exact).mean())
