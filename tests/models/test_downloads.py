"""Whole files and a node's ranges, through proxies, private certificates and a busy hub. Each is on loopback."""

import os
import subprocess
import sys

import pytest

from infercore import ModelError
from infercore.models import downloads
from tests.support.checkpoints import write_checkpoint
from tests.support.hub import small_hub
from tests.support.proxies import proxy_to, self_signed

pytestmark = pytest.mark.slow

# A process for each case, since huggingface_hub reads its variables once.
PROGRAM = """
import asyncio, sys
from infercore.cluster.weights.origins import HubOrigin
from infercore.models import Checkpoint

class Head:
    name = "the head"
    async def read(self, *_):
        return b"from the head"

print(asyncio.run(HubOrigin("org/tiny", "c" * 40, Head()).read("config.json", 2, 10)).decode())
try:
    print(Checkpoint("org/tiny").weights.embedding().shape)
except Exception as error:
    print(error)
"""
BOTH = ["model_type", "(258, 64)"]


def download(hub, home, **env):
    inherited = {name: value for name, value in os.environ.items() if not name.upper().endswith(("_PROXY", "_BUNDLE"))}
    inherited.pop("SSL_CERT_FILE", None)
    env = inherited | hub.env_for(home) | {name: str(value) for name, value in env.items()}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()


@pytest.fixture
def hub(tmp_path):
    with small_hub(write_checkpoint(tmp_path / "tiny"), tls=self_signed(tmp_path / "own.pem")) as server:
        yield server


@pytest.mark.parametrize(
    ("variable", "scheme", "bundle", "kind"),
    [
        ("HTTPS_PROXY", "http", "SSL_CERT_FILE", "http"),
        ("ALL_PROXY", "socks5h", "REQUESTS_CA_BUNDLE", "socks"),
        ("all_proxy", "socks", "CURL_CA_BUNDLE", "socks"),
    ],
)
def test_every_request_takes_the_proxy_and_trusts_the_bundle(hub, tmp_path, variable, scheme, bundle, kind):
    with proxy_to(hub.server_address) as proxy:
        env = {variable: f"{scheme}://127.0.0.1:{proxy.server_address[1]}/", bundle: tmp_path / "own.pem"}
        assert download(hub, tmp_path, **env) == BOTH
    assert proxy.tunnels == [kind] * len(hub.requests)


def test_a_plain_endpoint_takes_the_plain_proxy_unless_it_is_exempt(tmp_path):
    with small_hub(write_checkpoint(tmp_path / "tiny")) as hub, small_hub(hub.folder) as proxy:
        env = {"http_proxy": proxy.env_for(tmp_path)["HF_ENDPOINT"]}
        assert (download(hub, tmp_path / "a", **env), hub.requests) == (BOTH, [])
        proxy.requests.clear()
        assert (download(hub, tmp_path / "b", **env, NO_PROXY="::1,.test,127.0.0.1"), proxy.requests) == (BOTH, [])


def test_an_unknown_certificate_is_the_cause(hub, tmp_path):
    part, whole = download(hub, tmp_path)
    assert (part, hub.requests) == ("from the head", [])
    assert "CERTIFICATE_VERIFY_FAILED" in whole
    assert "set SSL_CERT_FILE" in whole


def test_offline_nothing_is_asked(hub, tmp_path):
    part, whole = download(hub, tmp_path, SSL_CERT_FILE=tmp_path / "own.pem", HF_HUB_OFFLINE=1)
    assert (part, hub.requests) == ("from the head", [])
    assert "HF_HUB_OFFLINE is set" in whole


def test_a_busy_hub_is_asked_again(hub, tmp_path):
    hub.refusals = {"config.json": [429, 503], "main": [429, 502], "tokenizer.json": [500], "model.safetensors": [504]}
    assert download(hub, tmp_path, SSL_CERT_FILE=tmp_path / "own.pem") == BOTH
    assert not any(hub.refusals.values())


def test_the_token_does_not_follow_a_redirect_to_another_host(tmp_path):
    with small_hub(write_checkpoint(tmp_path / "tiny")) as hub, small_hub(hub.folder) as storage:
        hub.storage = storage.env_for(tmp_path)["HF_ENDPOINT"]
        assert download(hub, tmp_path, HF_TOKEN="hf_secret") == BOTH
    assert {header for _, header in storage.asked} == {None}
    assert storage.ranges == [10]


@pytest.mark.parametrize(
    ("status", "headers", "expected"), [(503, {}, [1, 2, 4, 8]), (429, {"Retry-After": "999"}, [60] * 4), (404, {}, [])]
)
def test_retries_wait_and_end(monkeypatch, status, headers, expected):
    class RefusalError(Exception):
        response = type("Response", (), {"status_code": status, "headers": headers})

    def request():
        raise RefusalError

    monkeypatch.setattr(downloads.time, "sleep", (waits := []).append)
    with pytest.raises(ModelError, match=f"No file: the Hub answered {status}"):
        downloads.ask("No file", request)
    assert waits == expected
