import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
import uvicorn

from infercore.server.access_log import SERVER_SEND
from infercore.server.app import create_app
from infercore.server.chunks import chunk_writer
from infercore.server.replies import EventTemplate
from tests.support.engines import Stateful

START = {"type": "http.response.start", "status": 200}


@asynccontextmanager
async def connected(app, http, request):
    server = uvicorn.Server(uvicorn.Config(app, http=http, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        serving = asyncio.create_task(server.serve([listener]))
        writer.write(request)
        try:
            yield reader
        finally:
            writer.close()
            await writer.wait_closed()
            server.should_exit = True
            await serving


def unchunked(reply):
    rest, body = reply.partition(b"\r\n\r\n")[2], b""
    while size := int((parts := rest.partition(b"\r\n"))[0], 16):
        assert parts[2][size : size + 2] == b"\r\n"
        body, rest = body + parts[2][:size], parts[2][size + 2 :]
    return body


@pytest.mark.parametrize("http", ["h11", "auto"])
async def test_chunks_go_straight_to_the_socket_until_the_client_falls_behind(http):
    count, is_behind = 0, asyncio.Event()

    async def app(scope, receive, send):
        nonlocal count
        await send(START)
        write = chunk_writer(scope | {SERVER_SEND: send})
        while count < 1000 and write(b"x" * 50_000):
            count += 1
        is_behind.set()
        await send({"type": "http.response.body", "body": b"end"})

    async with connected(app, http, b"GET / HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n") as reader:
        await is_behind.wait()
        reply = await reader.read()
    assert 0 < count < 1000
    assert unchunked(reply) == b"x" * 50_000 * count + b"end"


async def test_a_client_of_http_1_0_gets_its_events_without_chunks():
    body = json.dumps({"prompt": "hi", "max_tokens": 5, "ignore_eos": True, "stream": True}).encode()
    request = b"POST /v1/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    async with Stateful() as llm, connected(create_app(llm), "h11", request) as reader:
        events = (await reader.read()).partition(b"\r\n\r\n")[2].split(b"\n\n")
    assert events[-2:] == [b"data: [DONE]", b""]
    assert sum(len(json.loads(event.removeprefix(b"data: "))["choices"][0]["text"]) for event in events[:-2]) == 5


@pytest.mark.parametrize("text", ["", 'a "b"\\\n', "é😀\ud800"])
def test_a_template_gives_the_event_with_any_text(text):
    def event(text):
        return {"before": '"', "choices": [{"text": text}], "after": None}

    assert EventTemplate(event).fill(text) == f"data: {json.dumps(event(text), separators=(',', ':'))}\n\n"
