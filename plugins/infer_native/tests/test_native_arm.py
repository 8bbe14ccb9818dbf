"""The cross-compiled wheel on an aarch64 Python under qemu, against this machine's kernels. It shows no speed."""

import os
import pickle
import random
import subprocess
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from infercore.testing.checkpoint import write_hybrid
from infercore_native.compiler import BLOCK_FORMATS
from plugins.infer_native.tests import calls
from plugins.infer_native.tests.test_native_features import CONFIGS, write_config
from plugins.infer_native.tests.test_native_matmuls import COUNTS, assert_close, awkward_inputs, awkward_weights
from tests.compat.releases import RELEASED
from tests.support.gguf_files import random_blocks, write_gguf

PYTHON = os.environ.get("ARM_PYTHON")
CPUS = {"cortex-a72": ["neon"], "neoverse-n1": ["dotprod", "neon"], "max,pauth-impdef=on": ["i8mm", "dotprod", "neon"]}
TOKENS = random.Random(0).choices(range(256), k=76)  # past a page, and past Gemma's window
NARROW = {"global_head_dim": 24}  # Gemma does not divide scores, so a wide head would magnify any rounding
CUTS = [1, 3, 6, 14, 75]
PRECISIONS = {
    "none": {"quantize": "none"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4", "kv_cache": "int8"},
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="Set ARM_PYTHON, as CONTRIBUTING.md says.")]


def passes(folder):
    """Each layer kind at each precision, and each block format."""
    with ZipFile(RELEASED / "0.1.0/files.zip") as file:
        file.extractall(folder, [name for name in file.namelist() if name.startswith("configs/")])
    models = {name: folder / "configs" / name for name in ("gpt2 plain", "codegen partial", "qwen3_moe plain")}
    for kind in (*CONFIGS, "hybrid"):
        (folder / kind).mkdir()
        models[kind] = write_hybrid(folder / kind) if kind == "hybrid" else write_config(folder / kind, kind, **NARROW)
    for kind, model in models.items():
        for name, options in PRECISIONS.items():
            options = options | {"threads": 2, "random_weights": kind != "hybrid"}
            yield ("pass", kind, name), ("logits_of", model, TOKENS, CUTS, options)
    for kind in BLOCK_FORMATS:
        path = write_gguf(folder / f"{kind}.gguf", kind, layers=1, inner=256)
        yield ("pass", kind, "blocks"), ("logits_of", path, TOKENS[:15], CUTS[:3], {"threads": 2})


def matmuls():
    chance = np.random.default_rng(0)
    for kind in BLOCK_FORMATS:
        data, x = random_blocks(kind, (32, 512), chance), chance.normal(size=(13, 512))
        for count in (*range(1, 7), 13):
            yield ("matmul", kind, count), ("block_products", kind, data, x[:count])
    for bits, version in ((8, 2), (6, 2), (4, 2), (4, 1)):
        entry, room = calls.packed("best", bits, awkward_weights())
        yield ("packing", bits), ("packed", bits, awkward_weights())
        for count in COUNTS:
            arguments = replace(entry, version=version), room, awkward_inputs(count)
            yield ("matmul", bits, version, count), ("multiplied", *arguments)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The calls, and what they give here."""
    listed = dict([*passes(tmp_path_factory.mktemp("models")), *matmuls()])
    return listed, {key: getattr(calls, name)("best", *arguments) for key, (name, *arguments) in listed.items()}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("cpu", CPUS, ids=[sets[0] for sets in CPUS.values()])
def test_it_picks_the_best_set_and_agrees_with_x86_on_every_format_and_layer_kind(work, cpu, tmp_path):
    (listed, expected), path = work, tmp_path / "calls"
    path.write_bytes(pickle.dumps(listed))
    env = os.environ | {"QEMU_CPU": cpu, "CC": "no-such-compiler", "INFERCORE_CACHE_DIR": str(tmp_path)}
    subprocess.run([PYTHON, Path(calls.__file__), path], env=env, check=True)
    usable, results = pickle.loads(path.read_bytes())
    assert usable == CPUS[cpu]
    assert results.keys() == expected.keys()
    for key, result in results.items():
        if key[0] == "packing":
            np.testing.assert_array_equal(result[1], expected[key][1], str(key))
        elif key[0] == "matmul":
            longest = max(each for each in results if each[:-1] == key[:-1])
            np.testing.assert_array_equal(result, results[longest][: len(result)], str(key))
            assert_close(results[longest], expected[longest])
        else:
            errors = np.abs(result - expected[key]) / expected[key].std()
            # A last bit may round an input the other way, or a router's near tie.
            assert errors.max() < 1e-4 if key[2] == "none" else np.median(errors) < 0.02, key
