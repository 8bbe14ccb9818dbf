"""Embeds 1,000 sentences of unlike lengths, beside sentence-transformers on the same threads.

Run it from the repository's root, with nothing else running: python -m benchmarks.embeddings

The sentences are from Python's own help topics. The peer gets its best batch size, in its default float32 and in
bfloat16, and all take turns.
"""

import argparse
import random
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.figures import spread
from infercore import LLM

MODELS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
]
_BATCH_SIZES = (8, 16, 32, 64)
_PEER_TYPES = ("float32", "bfloat16")
_REST_S = 0.5  # until the other's threads have stopped spinning


def sentences(count: int) -> list[str]:
    prose = " ".join(" ".join(topics.values()).split())
    return random.Random(0).sample(sorted(set(re.split(r"(?<=[.!?]) ", prose))), count)


def seconds(work: Callable[[], object]) -> float:
    time.sleep(_REST_S)
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def at_its_best(model: str, dtype: str, texts: list[str]) -> Callable[[], Any]:
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": dtype})
    encode = partial(peer.encode, texts, normalize_embeddings=True)
    return min((partial(encode, batch_size=size) for size in _BATCH_SIZES), key=seconds)


def compare(model: str, texts: list[str], options: argparse.Namespace) -> None:
    turns = {f"sentence-transformers, {dtype}": at_its_best(model, dtype, texts) for dtype in _PEER_TYPES}
    with ExitStack() as loaded:
        for setting in options.engines:
            engine, _, quantize = setting.partition(":")
            llm = loaded.enter_context(LLM(model, engine=engine, threads=options.threads, quantize=quantize or None))
            turns[setting] = partial(llm.embed, texts, normalize=True, truncate=True)
        vectors = [turn().astype(np.float64) for turn in turns.values()]
        times = np.array([[*map(seconds, turns.values())] for _ in range(options.runs)]).T
    for name, own, took in zip(turns, vectors, times, strict=True):
        cosines = np.sum(own * vectors[0], axis=1) / np.linalg.norm(own, axis=1)
        ratios = (spread([*peer / took], 2) for peer in times[: len(_PEER_TYPES)])
        cells = model, name, spread([*len(texts) / took], 0), *ratios, f"{cosines.min():.5f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--engines", nargs="*", default=["native"], help="each is ENGINE or ENGINE:QUANTIZE")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    import torch

    torch.set_num_threads(options.threads)
    print("| Model | Run by | Sentences/s | Over float32 | Over bfloat16 | Least cosine |\n" + "|---" * 6 + "|")
    for model in options.models:
        compare(model, sentences(options.sentences), options)


if __name__ == "__main__":
    main()
