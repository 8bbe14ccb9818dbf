"""Variables that others set."""

import os

import pytest

from infercore.cli.options import drop_service_variables
from tests.support.hub import small_hub
from tests.support.processes import STATEFUL, infercore, running, serving

LINK = "tcp://127.0.0.1:8000"
SERVICE = {
    "INFERCORE_SERVICE_HOST": "127.0.0.1",
    "INFERCORE_SERVICE_PORT": "8000",
    "INFERCORE_SERVICE_PORT_HTTP": "8000",
    "INFERCORE_PORT": LINK,
    "INFERCORE_PORT_8000_TCP": LINK,
    "INFERCORE_PORT_8000_TCP_PROTO": "tcp",
    "INFERCORE_PORT_8000_TCP_PORT": "8000",
    "INFERCORE_PORT_8000_TCP_ADDR": "127.0.0.1",
}


@pytest.mark.parametrize(
    ("port", "name", "kept"),
    [(LINK, "/web/infercore", ()), ("udp://[::1]:53", "mine", ("NAME",)), ("9000", "/mine", ("PORT", "NAME"))],
)
def test_only_what_a_service_or_a_link_set_is_dropped(monkeypatch, port, name, kept):
    monkeypatch.setenv("INFERCORE_PORT", port)
    monkeypatch.setenv("INFERCORE_NAME", name)
    drop_service_variables()
    assert tuple(each for each in ("PORT", "NAME") if f"INFERCORE_{each}" in os.environ) == kept


@pytest.mark.slow
def test_serve_gets_past_the_variables_of_a_kubernetes_service():
    with running("serve", *STATEFUL, "--api-key", " ", env=SERVICE) as server:  # so that it binds no fixed port
        assert server.logged("(?i)error: (.*)")[1].startswith("The API key is empty")


@pytest.mark.slow
def test_status_uses_no_proxy(tmp_path):
    with small_hub(tmp_path) as proxy, serving(*STATEFUL, env=SERVICE) as server:
        env = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), proxy.env_for(tmp_path)["HF_ENDPOINT"])
        assert infercore("status", "--url", server.url, env=env | {"no_proxy": "", "NO_PROXY": ""}).returncode == 0
    assert proxy.requests == []
