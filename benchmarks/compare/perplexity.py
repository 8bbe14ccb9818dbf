"""Perplexity by llama.cpp's method: a text is cut into chunks of 512 tokens, and the second half of each is scored."""

import math
import re
import subprocess
from pathlib import Path
from statistics import fmean

from benchmarks.compare.workloads import TEXT
from infercore import LLM

_SIZE, _CHUNKS = 512, 8


def ours(model: str, engine: str, quantize: str | None, threads: int, kv_cache: str | None = None) -> float:
    with LLM(model, engine=engine, quantize=quantize, kv_cache=kv_cache, threads=threads) as llm:
        tokens = llm.tokenize(TEXT)
        scores = llm.score([tokens[start : start + _SIZE] for start in range(0, _CHUNKS * _SIZE, _SIZE)])
    return math.exp(-fmean(logprob or 0 for score in scores for logprob in score.logprobs[_SIZE // 2 + 1 :]))


def theirs(programs: Path, gguf: Path, threads: int) -> float:
    (text := gguf.with_name("text.txt")).write_text(TEXT, "utf-8")
    options = ["--model", gguf, "--file", text, "--ctx-size", _SIZE, "--chunks", _CHUNKS, "--threads", threads]
    done = subprocess.run(
        [programs / "llama-perplexity", *map(str, options)], capture_output=True, text=True, check=True
    )
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])
