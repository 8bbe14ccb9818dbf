import psutil
import pytest
from starlette.testclient import TestClient

from infercore import AsyncLLM
from infercore.server.app import create_app
from infercore.server.page import markdown
from tests.support.processes import STATEFUL, serving, wait_until

PATH = "/page/markdown"


def test_it_needs_the_key_logs_nothing_and_its_process_is_replaced_and_ends_with_the_server():
    with serving(*STATEFUL, "--api-key", "k") as server:
        parent = psutil.Process(server.process.pid)
        assert server.http.post(PATH, json={"text": "a"}).status_code == 401
        server.http.headers["authorization"] = "Bearer k"
        assert server.http.post(PATH, json={"text": "a" * (markdown.MAX_CHARACTERS + 1)}).status_code == 400
        assert not parent.children()
        for _ in range(2):
            for child in parent.children():
                child.kill()
                wait_until(lambda child=child: has_ended(child))
            assert server.http.post(PATH, json={"text": "é\n\u2028"}).json()["blocks"][0][2].startswith("é")
        (child,) = parent.children()
        assert PATH not in server.log.read_text()
    wait_until(lambda: has_ended(child))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_text_that_takes_too_long_is_refused_and_the_next_is_served(monkeypatch):
    client = TestClient(create_app(AsyncLLM(engine="dummy")))
    with monkeypatch.context() as patch:
        patch.setattr(markdown, "PATIENCE_S", 0.01)
        refused = client.post(PATH, json={"text": "- *a* $b$\n" * 50_000})
    assert (refused.status_code, "limit of 0.01 s" in refused.text) == (422, True)
    assert client.post(PATH, json={"text": "*a*"}).json()["blocks"] == [["p", {}, ["em", {}, "a"]]]
