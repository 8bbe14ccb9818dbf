import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

import infercore_dummy
from infercore import ConfigError
from infercore.bench.timing import decode_speed, first_token_seconds
from infercore.bench.workload import Workload, measure
from infercore.contract import DeviceFigures
from infercore_dummy import StatefulEngine
from tests.support.checkpoints import LLAMA, edit_json
from tests.support.engines import registry_of
from tests.support.processes import STATEFUL, error_of, infercore

pytestmark = pytest.mark.slow

SHORT = ["--prompt-tokens", 12, "--new-tokens", 8, "--runs", 1]
# Two answers, the second begun two steps late. A step takes 1 s while the prompts run, and 0.25 s after.
ARRIVALS = [(0, 1), (0, 2), (0, 3), (1, 3), (0, 3.25), (1, 3.25), (0, 3.5), (1, 3.5), (0, 3.75), (1, 3.75), (1, 9)]


def test_decoding_is_timed_only_while_every_answer_is_decoding():
    assert decode_speed(ARRIVALS) == 8
    assert decode_speed([(0, 5), (0, 5.5), (0, 6)]) == 2
    assert first_token_seconds(ARRIVALS) == 2


def test_answers_that_never_overlap_give_no_speed():
    with pytest.raises(ConfigError, match="2 answers were never all decoding"):
        decode_speed([(0, 1), (0, 2), (1, 3), (1, 4)])


async def test_the_work_reaches_the_engine_and_a_device_gives_the_limit():
    steps = []

    class OnADevice(StatefulEngine):
        def prepare(self, shard):
            return replace(super().prepare(shard), weight_bytes=2_000_000_000)

        def forward(self, batch, wanted):
            steps.append([row.length for row in batch.rows])
            return super().forward(batch, wanted)

        def probe_device(self):
            return DeviceFigures(name="Abacus 9", copy_bandwidth=1e12, peak_memory=3 * 2**30)

    (spec,) = infercore_dummy.infercore_engines()
    settings = {"model": "dummy-stateful", "engine": "dummy", "registry": registry_of(replace(spec, create=OnADevice))}
    report = await measure(settings, Workload(concurrencies=(3,), prompt_tokens=10, new_tokens=6, runs=1))
    assert steps[-7:] == [[10] * 3] + [[1] * 3] * 6
    (level,) = report.levels
    assert report.limit == 500
    assert report.share_of_limit(level) == pytest.approx(level.decode_tokens_per_s / 1500)
    for text in ("Abacus 9", "1,000.0 GB/s", "500.0 tokens/s", "3.0 GiB (host"):
        assert text in report.to_table()


async def test_many_long_prompts_and_short_answers_can_be_timed():
    workload = Workload(concurrencies=(40,), prompt_tokens=300, new_tokens=4, runs=1)
    (level,) = (await measure({"model": "dummy-stateful", "engine": "dummy"}, workload)).levels
    assert level.decode_tokens_per_s > 0


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_a_config_alone_is_timed_and_leaves_nothing_behind(tmp_path, engine):
    edit_json(tmp_path / "config.json", **LLAMA)
    options = ["--engine", engine, "--quantize", "none", "--concurrency", "3,1", "--json", *SHORT]
    done = infercore("bench", "--model", tmp_path / "config.json", "--random-weights", *options)
    report = json.loads(done.stdout)
    matrices = 4 * 64 * (128 + 64 + 192 + 96) + 258 * 64
    assert (report["version"], report["engine"], report["precision"]) == (1, engine, "float32")
    assert report["weight_bytes"] == pytest.approx(4 * matrices, rel=0.01)
    assert report["limit_tokens_per_s"] == report["copy_bytes_per_s"] / report["weight_bytes"]
    assert [level["concurrency"] for level in report["levels"]] == [1, 3]
    for level in report["levels"]:
        assert level.pop("peak_device_bytes") is None
        assert min(level.values()) > 0
    assert not list(Path(os.environ["INFERCORE_CACHE_DIR"]).glob("random-*"))


def test_an_engine_with_only_four_methods_gets_a_table():
    lines = infercore("bench", "--engine", "dummy", *SHORT).stdout.splitlines()
    assert "no limit to show" in lines[2]
    assert [line.split()[0] for line in lines[-3:]] == ["Sequences", "1", "8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--concurrency", "1,x"], "whole numbers with commas between them, not '1,x'"),
        (["--concurrency", "0"], "from 1 to 4096, not 0"),
        (["--new-tokens", "1"], "--new-tokens must be from 2"),
        (["--max-sequences", "2"], "--max-sequences is 2, but this work needs 8"),
        (["--max-context", "100"], "needs 256"),
        (["--random-weights"], "cannot have random weights"),
    ],
)
def test_work_that_cannot_be_done_is_refused(options, message):
    assert message in error_of(infercore("bench", *STATEFUL, *options))
