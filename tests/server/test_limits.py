"""What a client can make the server hold is counted and has a deadline. The server shares this process."""

import asyncio
import json
import socket
import sys
from contextlib import ExitStack, asynccontextmanager

import httpx
import pytest
import uvicorn

from infercore.server import connections, ledger, replies
from infercore.server.app import create_app
from infercore.server.encoding import EncodedList, encode
from infercore.server.serving import listen
from infercore_dummy import StatefulEngine
from tests.support import processes
from tests.support.engines import Stateful, until

SMALL = {"prompt": "hi", "max_tokens": 2}
SCORED = {"prompt": "x" * 400, "n": 8, "echo": True, "logprobs": 20, "max_tokens": 0}  # its reply has 1 MB


class Served:
    def __init__(self, llm, address, http, server):
        self.llm, self.http, self._address, self.connections = llm, http, address, server.server_state.connections
        self.sockets = ExitStack()

    async def send(self, data):
        """Return a socket that reads nothing by itself."""
        client = self.sockets.enter_context(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setblocking(False)
        await (loop := asyncio.get_running_loop()).sock_connect(client, self._address)
        await loop.sock_sendall(client, data)
        return client

    async def post(self, body, missing=0):
        data = json.dumps(body).encode()
        head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % (len(data) + missing)
        return await self.send(head + data)

    async def status(self, body=SMALL):
        return (await self.http.post("/v1/completions", json=body)).status_code

    async def until_status(self, status, body=SMALL):
        while await self.status(body) != status:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@asynccontextmanager
async def served(*arguments, **options):
    async with Stateful(*arguments, **options) as llm:
        protocol = connections.limited_protocol()
        server = uvicorn.Server(
            uvicorn.Config(create_app(llm), http=protocol, lifespan="off", ws="none", log_config=None)
        )
        with listen("127.0.0.1", 0) as listener:
            address, serving = listener.getsockname(), asyncio.create_task(server.serve([listener]))
            try:
                async with httpx.AsyncClient(
                    base_url="http://{}:{}".format(*address), trust_env=False, timeout=60
                ) as http:
                    with (own := Served(llm, address, http, server)).sockets:
                        yield own
            finally:
                server.should_exit = True
                await serving


@pytest.fixture(autouse=True)
def _frequent_checks(monkeypatch):
    monkeypatch.setattr(connections, "CHECK_EVERY_S", 0.02)


@pytest.fixture
def gated():
    """An engine whose `encode` records its text, and waits at a document until it is let through."""

    class Gated(StatefulEngine):
        texts, gate = [], asyncio.Event()

        async def encode(self, shard, prompt):
            self.texts.append(prompt)
            if prompt.startswith("Document"):
                await self.gate.wait()
            return await super().encode(shard, prompt)

    return Gated


async def test_a_document_that_prompts_share_is_encoded_once(gated):
    gated.gate.set()
    async with served(gated) as server:
        assert await server.status({"prompt": list("abcdefgh"), "documents": ["one", "two"], "max_tokens": 1}) == 200
    assert sorted(gated.texts) == ["Document 1:\none\n\n", "Document 2:\ntwo\n\n", *"abcdefgh"]


async def test_a_request_in_intake_counts_against_the_queue_and_stops_at_a_hang_up(gated):
    async with served(gated, max_sequences=2, max_queue=2) as server:
        client = await server.post({"prompt": list("abcd"), "documents": ["one"]})
        await until(lambda: len(gated.texts) == 2)
        assert await server.status() == 429
        client.close()
        await server.until_status(200)
        gated.gate.set()
        assert await server.status() == 200
        assert gated.texts == ["a", "Document 1:\none\n\n", "hi", "hi"]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reply_that_is_not_read_keeps_its_places_until_the_write_deadline(monkeypatch, caplog, stream):
    async with served(max_sequences=8, max_queue=0) as server:
        await server.post(SCORED | {"stream": stream})
        await until(lambda: any(each.flow.write_paused for each in server.connections))
        await until(lambda: server.llm.status()["running"] == 0)
        assert await server.status() == 429
        monkeypatch.setattr(connections, "WRITE_TIMEOUT_S", 0.1)
        await server.until_status(200)
    assert "left a reply unread" in caplog.text


async def test_large_requests_share_a_limit_on_memory_that_leaves_room_for_small_ones(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_HELD_BYTES", 2**23)
    books = ledger.Ledger()
    monkeypatch.setattr("infercore.server.app.Ledger", lambda: books)
    large, scored = SMALL | {"user": "x" * 2**19}, SMALL | {"prompt": "x" * 800, "logprobs": 20, "echo": True}
    async with served() as server:
        assert [await server.status(each) for each in (large, scored)] == [200, 200]
        unfinished = await server.post(SMALL | {"user": "x" * 3 * 2**20}, missing=1)
        await until(lambda: books.held > 3 * 2**20)
        assert [await server.status(each) for each in (large, scored, SMALL)] == [429, 429, 200]
        assert server.llm.status()["running"] == 0
        unfinished.close()
        await until(lambda: books.held == 0)
        assert await server.status(large) == 200


@pytest.mark.parametrize("stream", [True, False])
async def test_generated_tokens_count_as_they_come_and_until_they_are_sent(monkeypatch, stream):
    books, body = ledger.Ledger(), {"prompt": "hi", "max_tokens": 30_000, "logprobs": 20, "stream": stream}
    monkeypatch.setattr("infercore.server.app.Ledger", lambda: books)
    monkeypatch.setattr(replies, "COUNT_EVERY_S", 0.01)
    async with served() as server:
        client = await server.post(body)
        await until(lambda: books.held)
        assert books.held < 2**22
        await until(lambda: books.held > 2**22)
        client.close()
        await until(lambda: books.held == 0)


@pytest.mark.parametrize("data", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nhost: x\r\n\r\nGET /"], ids=repr)
async def test_a_connection_that_sends_no_whole_request_is_closed(monkeypatch, data):
    async with served(delay=0.002) as server:
        streaming = asyncio.create_task(server.status({"prompt": "hi", "max_tokens": 40}))
        await until(lambda: server.llm.status()["running"])
        monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", 0.1)
        client = await server.send(data)
        while await asyncio.get_running_loop().sock_recv(client, 4096):
            pass
        assert await streaming == 200


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on descriptors to set.")
def test_more_silent_sockets_than_descriptors_leave_the_server_well_and_cost_one_line(monkeypatch):
    monkeypatch.setattr(processes, "COMMAND", ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *processes.COMMAND])
    with processes.serving(*processes.STATEFUL) as server, ExitStack() as stack:
        before, address = server.log.read_text(), (server.http.base_url.host, server.http.base_url.port)
        clients = [stack.enter_context(socket.create_connection(address, timeout=30)) for _ in range(300)]
        assert server.http.get("/health").is_success
        assert [client.recv(1) for client in clients] == [b""] * 300
        (line,) = server.log.read_text().removeprefix(before).splitlines()
        assert "more than 192" in line


async def test_lists_that_are_encoded_as_they_grow_give_the_json_of_plain_ones():
    numbers, outer = list(range(5000)), EncodedList()
    outer.extend([{"a": await EncodedList.of_scalars(numbers)}, EncodedList()])
    outer.extend([])
    outer.extend(["\ud800"])
    assert json.loads("".join(encode({"all": outer}))) == {"all": [{"a": numbers}, [], "\ud800"]}
    with pytest.raises(ValueError, match="not JSON compliant"):
        encode([float("nan")])
