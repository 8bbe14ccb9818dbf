"""Files that a release wrote open whole, and nothing in them is made or fetched again."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect
from tritonclient import grpc

from infercore.llm import EngineFactory
from infercore.testing.rig import rigged
from tests.compat import releases
from tests.compat.releases import PRECISIONS, PROMPT, prompt_logprobs
from tests.support.browser import ask, chromium, visiting
from tests.support.cluster import Cluster
from tests.support.processes import STATEFUL, infercore, serving
from tests.support.triton import Triton

pytestmark = pytest.mark.slow

# Quantised matmuls round their inputs in a way that depends on the CPU. Misread weights err by about 1.
TOLERANCES = {"float32": 1e-4, "int8": 0.05, "int4": 0.05}


def stamps(cache):
    found = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in releases.weights_in(cache)}
    assert found
    return found


def test_every_family_keeps_the_key_of_its_converted_weights(archive, expected):
    assert {name: releases.folder_key(archive / "configs" / name) for name in expected["keys"]} == expected["keys"]


@pytest.mark.parametrize("engine", ["native", "onnx"])
def test_converted_weights_are_used_as_they_are(archive, expected, engine, monkeypatch):
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(cache := archive / "converted"))
    before = stamps(cache)
    for name, precision, logprobs in expected["logprobs"][engine]:
        actual = prompt_logprobs(archive / "models" / name, engine=engine, **PRECISIONS[precision])
        assert stamps(cache) == before, f"{name} in {precision} was converted again."
        assert actual == pytest.approx(logprobs, abs=TOLERANCES[precision]), (name, precision)


def test_a_cache_on_disk_does_not_outlive_the_older_int4_weights_that_filled_it(archive, monkeypatch):
    monkeypatch.setenv("INFERCORE_CACHE_DIR", str(cache := archive / "converted"))

    def cache_format():
        factory = EngineFactory(archive / "models/llama", engine="native", threads=1, quantize="int4")
        with rigged(factory, factory.whole) as rig:
            return rig.stage.capabilities.cache_format

    older = cache_format()
    assert cache_format() == older
    shutil.rmtree(cache / "native/v1")
    assert cache_format() != older


def test_a_node_serves_the_weights_that_it_fetched(archive, expected):
    before = stamps(archive / "node")
    with Cluster() as cluster:
        node, text = releases.answer_through_a_node(cluster, archive)
        assert "fetching" not in node.log.read_text()
    assert text == expected["text"]
    assert stamps(archive / "node") == before


def test_a_batch_resumes_from_its_results(archive):
    source, target = archive / "requests.jsonl", archive / "results.jsonl"
    written = target.read_bytes()
    source.write_text(source.read_text() + '{"id": "new", "prompt": "More", "max_tokens": 2}\n')
    done = infercore(*releases.BATCH, "--input", source, "--output", target)
    assert "has the first 3 of 4 results already" in done.stderr
    assert "has 3 answers, and 1 lines that were refused" in done.stderr
    assert json.loads(target.read_bytes().removeprefix(written))["id"] == "new"


def test_exported_models_and_triton_still_work_together(archive, expected):
    for path in archive.glob("triton/*/config.pbtxt"):
        path.write_text(path.read_text().replace(releases.PLACEHOLDER, str(archive)))
    arrays = {"input_ids": PROMPT, "input_lengths": [len(PROMPT)], "request_output_len": [2]}
    inputs = [
        grpc.InferInput(name, [1, len(values)], "INT32").set_data_from_numpy(np.array([values], np.int32))
        for name, values in arrays.items()
    ]
    with Triton(archive / "triton") as triton, grpc.InferenceServerClient(triton.url) as client:
        options = {"url": triton.url, "model": "infercore"}
        actual = prompt_logprobs(archive / "models/llama", engine="triton", dtype="float32", engine_options=options)
        tokens = client.infer("py-model", inputs).as_numpy("output_ids").ravel().tolist()
    assert ["llama", "float32", pytest.approx(actual, abs=TOLERANCES["float32"])] in expected["logprobs"]["onnx"]
    assert (tokens[: len(PROMPT)], len(tokens)) == (PROMPT, len(PROMPT) + 2)


def test_the_page_opens_its_chats_and_settings(expected):
    with serving(*STATEFUL) as server, chromium() as browser, visiting(browser, server) as page:
        page.evaluate("(stored) => Object.assign(localStorage, stored)", expected["page"])
        page.reload()
        page.get_by_role("button", name="An old question", exact=True).click()
        expect(page.locator(".answer em")).to_have_text("old")
        assert page.evaluate("({...localStorage})") == expected["page"]
        with page.expect_request("**/chat/completions") as sent:
            ask(page, "More")
        body = sent.value.post_data_json
    assert [each["content"] for each in body["messages"]] == ["Be brief.", "An old question", "An *old* answer", "More"]
    assert (body["temperature"], body["seed"]) == (0.5, 7)


def test_the_example_plugin_passes_the_conformance_suite(archive):
    (installed := archive / "example/src/infercore_numpy-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: infercore-numpy\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[infercore]\nnumpy = infercore_numpy\n")
    path = os.pathsep.join([str(installed.parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "pytest", "--verbose", f"--basetemp={archive / 'scratch'}", "tests/test_numpy.py"]
    done = subprocess.run(
        command, cwd=archive / "example", env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for check in ("it_matches_the_reference", "split_equals_whole", "a_fork_equals_a_cold_run"):
        assert f"test_{check} PASSED" in done.stdout
