"""What is kept of each release, in `released/VERSION`: its surface, and an archive of files that it wrote."""

import os
from pathlib import Path

from infercore import LLM, EngineConfig, SamplingParams
from infercore.engine import Store
from infercore.models import Checkpoint
from tests.support.processes import STATEFUL

RELEASED = Path(__file__).with_name("released")
PLACEHOLDER = "{archive}"
"""Stands for the archive's own folder, in a file that holds an absolute path."""

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]
PRECISIONS = {"float32": {"dtype": "float32"}, "int8": {"quantize": "int8"}, "int4": {"quantize": "int4"}}
BATCH = ["run", *STATEFUL, "--temperature", 0.5, "--seed", 1, "--stop", "zz"]
EXACT = ["--engine", "onnx", "--threads", 1, "--dtype", "float32"]

_WRITTEN_AT = 1_700_000_000


def date_models(archive):
    """A local checkpoint's revision includes the times of its files, which neither git nor zip restores."""
    for path in archive.glob("models/*/*"):
        os.utime(path, (_WRITTEN_AT, _WRITTEN_AT))


def prompt_logprobs(model, **options):
    with LLM(model, threads=1, **options) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=0, prompt_logprobs=0))
    return [each.logprob for each in result.prompt_logprobs]


def folder_key(folder):
    """Return the name of the folder for the converted weights of a model with this config, at a fixed revision."""
    model = {"model_id": "model", "checkpoint": Checkpoint(str(folder), random_weights=True)}
    config = EngineConfig(**model, threads=1, free_memory=0, max_context=8, max_sequences=1, cache_dir=Path())
    return Store.for_model(config, 1).folder.name


def weights_in(cache):
    """Return the weights in a cache, with their checksums. Kernels and graphs change with the code."""
    return [path for path in cache.glob("*/v*/**/*") if path.is_file() and path.suffix and ".onnx" not in path.suffixes]


def answer_through_a_node(cluster, archive):
    """Return a node that keeps its weights in the archive, and the text that it completes as the last stage."""
    node = cluster.node("a", *EXACT[:4], env={"INFERCORE_CACHE_DIR": str(archive / "node")})
    head = cluster.head([node], "--model", archive / "models/llama", *EXACT, "--split", "1,1")
    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return node, head.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
