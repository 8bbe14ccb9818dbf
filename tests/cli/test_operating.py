"""`infercore doctor` and `infercore status`."""

import json
import socket
from contextlib import ExitStack

import pytest

from infercore.cluster.net.trust import VARIABLE, new_token
from infercore.engine import Store
from tests.support.cluster import DUMMY, Cluster
from tests.support.damage import damage
from tests.support.processes import STATEFUL, error_of, infercore, serving

pytestmark = pytest.mark.slow

TOKEN = new_token()


@pytest.fixture
def closed():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def findings(done):
    """By subject: the verdict, and then the text with its remedy."""
    lines = done.stdout.replace("\n" + " " * 9, " ").partition("\n\n")[0].splitlines()
    return {line[9:].partition(": ")[0]: f"{line[:9].strip()}: {line.partition(': ')[2]}" for line in lines}


def test_the_doctor_names_each_peers_fault_and_its_remedy(closed, tmp_path):
    def release(name, protocol):
        (folder := tmp_path / name).mkdir()
        change = f"infercore.__version__ = '9.9'; facts.PROTOCOL += {protocol}"
        (folder / "sitecustomize.py").write_text(
            f"import infercore; from infercore.cluster.wire import facts; {change}"
        )
        return {VARIABLE: TOKEN, "PYTHONPATH": str(folder)}

    cases = [
        ({VARIABLE: TOKEN}, ("a has infercore", "ms away")),
        ({VARIABLE: new_token()}, ("problem: ", f"It has another {VARIABLE}", "the same")),
        ({}, ("problem: ", f"It has no {VARIABLE}", "the same")),
        (release("unlike", 1), ("problem: ", "infercore 9.9", "Install the same version")),
        (release("alike", 0), ("warning: ", "infercore 9.9", "It can work")),
    ]
    with Cluster() as cluster:
        nodes = [cluster.node("a", *DUMMY, env=env) for env, _ in cases]
        expected = {node.address: words for node, (_, words) in zip(nodes, cases, strict=True)}
        expected[closed] = "problem: ", "Nothing is listening", "Start 'infercore node'"
        expected["a b"] = "problem: ", "is not an address"
        done = infercore("doctor", env={VARIABLE: TOKEN, "INFERCORE_PEER": json.dumps([*expected])})
    found = findings(done)
    for address, words in expected.items():
        assert all(word in found[f"peer {address}"] for word in words)
    assert (done.returncode, TOKEN in done.stdout + done.stderr) == (1, False)
    assert found["engine dummy"] == "ok: devices: cpu"
    assert found["converted weights"].startswith(("ok", "warning"))


def test_the_doctor_finds_a_damaged_token_and_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    found = findings(infercore("doctor", env={VARIABLE: TOKEN[:-1], "INFERCORE_CACHE_DIR": f"{tmp_path}/file/cache"}))
    assert found["token"].startswith("problem: INFERCORE_CLUSTER_TOKEN is not a whole token")
    assert found["converted weights"].startswith("problem: Nothing can be written")


def test_the_doctor_names_a_damaged_file_and_counts_those_with_no_checksum(tmp_path):
    store = Store(tmp_path / "onnx/v1/model-0")
    _, damaged, _ = (store.ensure(name, lambda file: file.write(b"weights"), 7) for name in "abc")
    env = {"INFERCORE_CACHE_DIR": str(tmp_path), "CC": "none"}  # or it would store the native kernels there
    assert findings(infercore("doctor", env=env))["stored files"] == "ok: 3 match their checksums"
    damage(damaged)
    (store.folder / "checksums/c.v1").unlink()
    found = findings(done := infercore("doctor", env=env))
    assert found["damaged file"].startswith(f"problem: {damaged} does not match its checksum. The next start")
    assert found["stored files"].startswith("warning: 1 match their checksums, and 1 from an earlier version have none")
    assert (found["stored files"].endswith(f"delete {store.folder}"), done.returncode) == (True, 1)


def test_status_says_why_it_has_nothing_to_show(closed):
    assert "No server answers" in error_of(infercore("status", "--url", closed))
    assert "write it like" in error_of(infercore("status", "--url", "file:///etc/hostname"))
    with ExitStack() as stack:
        server = stack.enter_context(
            serving(*STATEFUL, "--api-key", "k", "--peer", closed, "--split", "4,4", ready=False)
        )
        assert "needs its API key" in error_of(infercore("status", "--url", server.url))
        assert "is not 'infercore serve'" in error_of(infercore("status", "--url", f"{server.url}/x", "--api-key", "k"))
        done = infercore("status", "--url", server.url, "--api-key", "k")
    assert done.returncode == 1
    assert f"is waiting. Waiting for {closed}. Nothing is listening there." in done.stdout
