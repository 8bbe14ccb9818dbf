import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from infercore.server.app import create_app
from infercore_dummy import StatefulEngine
from tests.support.engines import Stateful
from tests.support.processes import STATEFUL, error_of, infercore, serving, wait_until

SLOW = [*STATEFUL, "--engine-option", "delay=0.002"]
ENDLESS = {"prompt": "hi", "max_tokens": 30_000}


@contextmanager
def pending(server, **changes):
    """A request that the client abandons at the end of the block."""
    body = json.dumps(ENDLESS | changes).encode()
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        yield


def events(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def test_the_cluster_route_shows_the_stages():
    with serving("--engine", "dummy", "--split", "3,5") as server:
        cluster = server.cluster()
        assert server.url.startswith("http://127.0.0.1:")
        assert server.http.get("/health").json() == {"status": "ok"}
    stages = [(s["node"], s["engine"], s["start_layer"], s["end_layer"]) for s in cluster["stages"]]
    assert stages == [("local", "dummy", 0, 2), ("local", "dummy", 3, 7)]
    assert (len(cluster["nodes"]), cluster["running"], cluster["waiting"], cluster["recoveries"]) == (1, 0, 0, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_work_running_or_waiting(stream):
    with serving(*SLOW, "--max-sequences", 1, "--max-queue", 1) as server:
        with pending(server, stream=stream):
            wait_until(lambda: server.cluster()["running"] == 1)
            with pending(server, stream=stream):
                wait_until(lambda: server.cluster()["waiting"] == 1)
                refused = server.http.post("/v1/completions", json=ENDLESS | {"stream": stream})
            wait_until(lambda: server.cluster()["waiting"] == 0)
        wait_until(lambda: server.cluster()["running"] == 0)
        cache = server.cluster()["cache"]
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert cache["running_tokens"] == cache["idle_tokens"] == 0


def test_sigterm_lets_an_answer_finish():
    with serving(*SLOW, "--shutdown-timeout", 100) as server:
        with server.http.stream(
            "POST", "/v1/completions", json={"prompt": "hi", "max_tokens": 60, "stream": True}
        ) as r:
            server.process.send_signal(signal.SIGTERM)
            chunks = events(r.iter_lines())
        assert server.process.wait(60) == 0
    assert len("".join(chunk["choices"][0]["text"] for chunk in chunks)) == 60


def test_sigterm_ends_a_long_answer_with_an_error():
    with serving(*SLOW, "--shutdown-timeout", 0) as server, ThreadPoolExecutor() as pool:
        whole, streamed = (
            pool.submit(server.http.post, "/v1/completions", json=ENDLESS | {"stream": stream})
            for stream in (False, True)
        )
        wait_until(lambda: server.cluster()["running"] == 2)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert whole.result().status_code == 503
        assert "shut down" in events(streamed.result().text.splitlines())[-1]["error"]["message"]


def test_a_busy_port_gives_one_message():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is already in use" in error_of(infercore("serve", *STATEFUL, "--port", port))


def test_a_model_that_cannot_load_ends_the_server(tmp_path):
    assert "config.json" in error_of(infercore("serve", "--port", 0, "--model", tmp_path))


def in_process(llm, **settings):
    return httpx.AsyncClient(transport=httpx.ASGITransport(create_app(llm, **settings)), base_url="http://127.0.0.1")


async def test_health_needs_no_key_and_waits_for_the_model():
    llm = Stateful()
    async with in_process(llm, api_key="k") as http:
        assert (await http.get("/health")).status_code == 503
        async with llm:
            assert (await http.get("/health")).status_code == 200
            assert (await http.get("/cluster")).status_code == 401
            assert (await http.get("/cluster", headers={"authorization": "Bearer k"})).status_code == 200


async def test_an_engine_fault_is_an_error_and_never_an_empty_answer():
    class Broken(StatefulEngine):
        def forward(self, batch, wanted):
            raise MemoryError

    async with Stateful(Broken) as llm, in_process(llm) as http:
        whole = await http.post("/v1/completions", json={"prompt": "hi"})
        streamed = await http.post("/v1/completions", json={"prompt": "hi", "stream": True})
    assert whole.status_code == 500
    assert "MemoryError" in whole.json()["error"]["message"]
    assert events(streamed.text.splitlines()) == [whole.json()]


def test_an_empty_key_does_not_open_the_server():
    assert "key is empty" in error_of(infercore("serve", *STATEFUL, "--port", 0, env={"INFERCORE_API_KEY": ""}))


def test_sigterm_answers_a_client_that_is_still_sending():
    with serving(*STATEFUL, "--shutdown-timeout", 0) as server:
        connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
        with connection, connection.makefile("rb") as answer:
            connection.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n"
            )
            assert b" 100 " in answer.readline()
            server.process.send_signal(signal.SIGTERM)
            assert b" 503 " in answer.read()
        assert server.process.wait(60) == 0
