import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from infercore import LLM, ConfigError, SamplingParams
from infercore.models import DecoderWeights
from tests.support.checkpoints import write_checkpoint
from tests.support.damage import damage
from tests.support.processes import infercore

KILLED_IN_A_WRITE = """
import os, sys, infercore
synced, sync = [], os.fsync
os.fsync = lambda file: os._exit(9) if len(synced) == 2 else synced.append(sync(file))
infercore.LLM(sys.argv[1], engine="onnx")
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(model, **options):
    with LLM(model, engine="onnx", threads=1, **options) as llm:
        return llm.generate("hello", SamplingParams(max_tokens=16, ignore_eos=True))[0].tokens


def contents(cache):
    return {path.name: hashlib.sha256(path.read_bytes()).digest() for path in cache.rglob("*.bin")}


def test_another_split_reads_no_weights(tiny_llama, cache, monkeypatch):
    expected = answer(tiny_llama)
    assert {path.relative_to(cache).parts[:2] for path in cache.rglob("*.bin")} == {("onnx", "v1")}
    for method in ("embedding", "layer", "head"):
        monkeypatch.setattr(DecoderWeights, method, lambda *_: 1 / 0)
    assert answer(tiny_llama, split=[1, 3]) == expected


@pytest.mark.slow
def test_a_cached_start_does_not_import_the_converter(tiny_llama):
    write = ["run", "--engine", "onnx", "hi", "--model", tiny_llama, "--max-tokens", 1]
    first, second = (infercore(*write, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr for _ in range(2))
    assert "onnx.helper" in first
    assert "onnx.helper" not in second
    assert "ml_dtypes" not in second


def test_each_precision_has_its_own_files(tiny_llama, cache):
    for quantize in ("none", "int8", "int4"):
        answer(tiny_llama, quantize=quantize)
    assert len([name for name in contents(cache) if name.startswith("layer0.")]) == 3


def test_changed_weights_are_converted_again(tmp_path):
    before = answer(write_checkpoint(tmp_path / "model"))
    assert answer(write_checkpoint(tmp_path / "model", seed=1)) == answer(write_checkpoint(tmp_path / "new", seed=1))
    assert answer(tmp_path / "model") != before


def test_a_killed_conversion_carries_on(tiny_llama, cache, monkeypatch):
    assert subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, tiny_llama], check=False).returncode == 9
    assert len(contents(cache)) == 2
    answer(tiny_llama)
    assert not list(cache.rglob("partial"))
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(clean := cache.with_name("clean")))
    answer(tiny_llama)
    assert contents(cache) == contents(clean)


@pytest.mark.parametrize("pattern", ["layer1.*", "embedding.*", "graph-*"])
def test_a_truncated_file_is_made_again(tiny_llama, cache, pattern):
    expected = answer(tiny_llama)
    os.truncate(next(cache.glob(f"onnx/v1/*/{pattern}")), 1000)
    assert answer(tiny_llama) == expected


@pytest.mark.parametrize("pattern", ["layer1.*", "head.*", "embedding.*", "graph-*"])
def test_a_damaged_file_of_the_same_size_and_time_is_made_again(tiny_llama, cache, pattern, caplog):
    expected, sound = answer(tiny_llama), contents(cache)
    damage(path := next(cache.glob(f"onnx/v1/*/{pattern}")))
    assert (answer(tiny_llama), contents(cache)) == (expected, sound)
    assert caplog.text.count(f"{path} is damaged") == 1


def test_several_starts_at_once_agree(tiny_llama):
    with ThreadPoolExecutor(3) as pool:
        runs = list(
            pool.map(
                lambda _: infercore("run", "hi", "--engine", "onnx", "--model", tiny_llama, "--max-tokens", 8), range(3)
            )
        )
    assert [(run.returncode, run.stdout) for run in runs] == [(0, runs[0].stdout)] * 3


def test_a_cache_that_cannot_be_written_says_what_to_do(tiny_llama, cache):
    cache.write_text("a file, where a folder should be")
    with pytest.raises(ConfigError, match="INFERCORE_CACHE_DIR"):
        answer(tiny_llama)
