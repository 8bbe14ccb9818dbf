"""Records the installed infercore as a release, for every later one to be tested against. Run: nox -s record"""

import json
import os
import shutil
import string
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from tokenizers import Tokenizer, decoders, models

from infercore import __version__
from tests.compat import releases, surface
from tests.support.browser import adjust, ask, chromium, finished_answer, visiting
from tests.support.cluster import Cluster
from tests.support.families import CASES, save_random
from tests.support.processes import STATEFUL, infercore, serving
from tests.support.triton import export

_SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 32, "eos_token_id": 0}
_GATED = _SIZES | {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": None}
# Between them they have every kind of weight: biases, positions, norms of queries and of outputs, and experts.
_MODELS = {
    "llama": _GATED | {"num_hidden_layers": 2, "attention_bias": True},
    "gpt2": _SIZES | {"n_positions": 32, "n_inner": 16},
    "gemma3_text": _GATED,
    "qwen3_moe": _GATED | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16},
}
_REQUESTS = [
    {"id": "é", "prompt": "Once", "max_tokens": 4, "logprobs": 1},
    {"id": "refused", "prompt": "Twice", "temperature": -1},
    {"custom_id": 3, "body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "n": 2}},
]


def write_models(archive):
    for name, config in _MODELS.items():
        network = save_random(folder := archive / "models" / name, {"model_type": name, **config})
        shutil.rmtree(folder)
        network.half().save_pretrained(folder)
        tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(string.ascii_letters[:32])}, []))
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
    releases.date_models(archive)


def write_converted(archive):
    os.environ["INFERCORE_CACHE_DIR"] = str(archive / "converted")
    return {
        engine: [
            [name, precision, releases.prompt_logprobs(archive / "models" / name, engine=engine, **options)]
            for name in _MODELS
            for precision, options in releases.PRECISIONS.items()
            if name == "llama" or precision != "int8"
        ]
        for engine in ("native", "onnx")
    }


def write_configs(archive):
    from transformers import AutoConfig

    for name, config in CASES.items():
        AutoConfig.for_model(**config).save_pretrained(archive / "configs" / name)
    return {name: releases.folder_key(archive / "configs" / name) for name in CASES}


def write_batch(archive):
    (source := archive / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in _REQUESTS))
    done = infercore(*releases.BATCH, "--input", source, "--output", archive / "results.jsonl")
    assert "has 2 answers" in done.stderr, done.stderr


def write_exports(archive):
    for arguments in (["--layers", "0-1", "--memory", "1GiB"], ["--contract", "fauxpilot"]):
        export(archive / "triton", "--model", archive / "models/llama", *arguments)
    for path in archive.glob("triton/*/config.pbtxt"):
        path.write_text(path.read_text().replace(str(archive), releases.PLACEHOLDER))


def page_storage():
    reply = ["--engine-option", "reply=An *old* answer"]
    with serving(*STATEFUL, *reply) as server, chromium() as browser, visiting(browser, server) as page:
        adjust(page, system="Be brief.", temperature=0.5, seed=7)
        ask(page, "An old question")
        finished_answer(page)
        return page.evaluate("({...localStorage})")


def record(target, example):
    with TemporaryDirectory() as scratch, TemporaryDirectory() as cache:
        write_models(archive := Path(scratch).resolve())
        expected = {"logprobs": write_converted(archive), "keys": write_configs(archive)}
        os.environ["INFERCORE_CACHE_DIR"] = cache
        with Cluster() as cluster:
            _, expected["text"] = releases.answer_through_a_node(cluster, archive)
        write_batch(archive)
        write_exports(archive)
        (archive / "expected.json").write_text(json.dumps(expected | {"page": page_storage()}))
        shutil.copytree(example, archive / "example", ignore=shutil.ignore_patterns("__pycache__"))
        caches = [archive / "converted", archive / "node"]
        kept = [path for path in archive.rglob("*") if path.is_file() and not {*caches} & {*path.parents}]
        kept += [path for each in caches for path in releases.weights_in(each)]
        target.mkdir(parents=True)
        with ZipFile(target / "files.zip", "w") as file:
            for path in sorted(kept):
                file.writestr(ZipInfo(path.relative_to(archive).as_posix()), path.read_bytes(), ZIP_DEFLATED)
    (target / "surface.txt").write_text(surface.dumps(surface.describe()), "utf-8")


if __name__ == "__main__":
    if (folder := releases.RELEASED / __version__).exists():
        sys.exit(f"{folder} is already there, and a release's record never changes. Set the new version first.")
    record(folder, Path("examples/numpy_engine"))
