"""Downloads, through the real client, from a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.processes import error_of, infercore

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name = self.path.rpartition("/")[2]
        if self.path.startswith("/api/models/org/tiny/revision"):
            siblings = [{"rfilename": path.name} for path in self.server.folder.iterdir()]
            self.answer(200, json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode())
        elif self.path.startswith("/org/tiny/resolve/") and name not in self.server.withheld:
            self.answer(200, (self.server.folder / name).read_bytes())
        else:
            self.answer(403 if name in self.server.withheld else 404, b"")

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests, server.withheld = write_checkpoint(tmp_path / "tiny", indexed=True), [], set()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "INFERCORE_CACHE_DIR": str(tmp_path / "converted"),
        }
        server.run = lambda model="org/tiny": infercore("run", "hi", "--max-tokens", 8, "--model", model, env=env)
        server.env = env
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_then_starts_without_the_network(hub):
    first = hub.run()
    assert first.stdout == hub.run(hub.folder).stdout != ""
    assert "Downloading layer3.safetensors" in first.stderr
    hub.requests.clear()
    assert hub.run().stdout == first.stdout
    assert hub.requests == []


@pytest.mark.parametrize("interrupted_at", ["tokenizer_config.json", "layer2.safetensors"])
def test_an_interrupted_download_carries_on(hub, interrupted_at):
    hub.withheld.add(interrupted_at)
    assert "org/tiny" in error_of(hub.run())
    hub.withheld.clear()
    hub.requests.clear()
    assert hub.run().stdout == hub.run(hub.folder).stdout != ""
    assert any(interrupted_at in path for path in hub.requests)


def test_random_weights_fetch_only_the_config_and_do_not_spoil_a_real_start(hub):
    options = ["--random-weights", "--concurrency", 1, "--runs", 1, "--new-tokens", 2]
    assert "with random weights" in infercore("bench", "--model", "org/tiny", *options, env=hub.env).stdout
    assert {path.rpartition("/")[2] for path in hub.requests if path.startswith("/org/")} == {"config.json"}
    assert hub.run().stdout == hub.run(hub.folder).stdout != ""


def test_a_wrong_name_gives_one_message(hub):
    assert "'org/typo' is not a folder, and cannot be fetched" in error_of(hub.run("org/typo"))


def test_an_unsupported_family_is_refused_before_its_weights_are_fetched(hub):
    write_checkpoint(hub.folder, indexed=True, model_type="mamba")
    assert "mamba" in error_of(hub.run())
    assert not any(path.endswith(".safetensors") for path in hub.requests)
