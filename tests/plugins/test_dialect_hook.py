import json
from types import SimpleNamespace

import httpx
import jsonschema
import pytest

from infercore import AsyncLLM, ConfigError, hookimpl
from infercore.plugins import Dialect, Registry
from infercore.server import Operation
from infercore.server.app import create_app
from tests.support.plugins import installed
from tests.support.processes import STATEFUL, serving

KEY = {"Authorization": "Bearer secret"}
PLUGIN = """
from infercore import hookimpl
from infercore.plugins import Dialect

def load():
    from pydantic import BaseModel
    from infercore.server import Body, ErrorFormat, Operation, Reply

    class ChatRequest(Body):  # the name of one of the core's
        question: str
        stream: bool = False

    class Answer(BaseModel):
        answer: str

    class Failure(BaseModel):
        oops: str

    async def ask(service, body):
        service.name(body.model)
        generation = await service.llm.submit([body.question], body.params())

        async def whole():
            return {"answer": (await generation.results())[0].text}

        return Reply(generation, ({"piece": delta.text} async for delta in generation) if body.stream else whole)

    async def forget(service, request):
        return {"answer": request.path_params["model"]}

    errors = ErrorFormat(lambda error: {"oops": str(error)}, Failure)
    return [
        Operation("POST", "/api/ask", "An answer", ask, Answer, ChatRequest, errors),
        Operation("POST", "/oracle/{model}", "An answer from one model", ask, Answer, ChatRequest, errors),
        Operation("DELETE", "/oracle/{model}", "Nothing", forget, Answer, errors=errors),
    ]

@hookimpl
def infercore_dialects():
    return [Dialect("oracle", load), Dialect("broken", lambda: 1 / 0)]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = installed(tmp_path_factory.mktemp("plugin"), PLUGIN)
    with serving(*STATEFUL, "--engine-option", "reply=Hello.", "--api-key", "secret", env=env) as started:
        yield started


def ask(server, path="/api/ask", headers=KEY, **fields):
    return server.http.post(path, json={"question": "Hi", **fields}, headers=headers)


def test_a_plugins_dialect_answers_whole_and_streamed_with_the_usual_controls(server):
    assert ask(server).json() == {"answer": "Hello."}
    assert ask(server, max_tokens=2).json() == {"answer": "He"}
    events = [line.removeprefix("data: ") for line in ask(server, stream=True).text.splitlines() if line]
    assert "".join(json.loads(event)["piece"] for event in events[:-1]) == "Hello."


def test_a_paths_parameters_reach_the_route(server):
    assert ask(server, "/oracle/dummy-stateful").json() == {"answer": "Hello."}
    assert ask(server, "/oracle/other").status_code == 404
    assert server.http.delete("/oracle/other", headers=KEY).json() == {"answer": "other"}


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"headers": {}}, 401, "API key"),
        ({"headers": KEY | {"Origin": "https://example.com"}}, 403, "origin"),
        ({"mirostat": 2}, 400, "mirostat"),
        ({"question": "x" * 2**22}, 413, "limit"),
        ({"path": "/api/ask/more"}, 404, "Not Found"),
    ],
)
def test_it_has_the_servers_guards_with_errors_in_its_own_form(server, changes, status, message):
    reply = ask(server, **changes)
    assert reply.status_code == status
    assert message in reply.json()["oops"]


def test_its_requests_are_logged_and_counted(server):
    ask(server, headers=KEY | {"x-request-id": "mine"})
    server.logged(r"\[mine\] /api/ask done: 2 tokens in")
    assert 'route="/api/ask",status="200"' in server.http.get("/metrics", headers=KEY).text


def test_it_is_in_the_openapi_document(server):
    document = server.http.get("/openapi.json", headers=KEY).json()

    def validator(part):
        return jsonschema.Draft202012Validator(part["content"]["application/json"]["schema"] | document)

    own, chat = (document["paths"][path]["post"] for path in ("/api/ask", "/v1/chat/completions"))
    assert validator(own["requestBody"]).is_valid({"question": "Hi", "temperature": 0.5})
    assert not validator(chat["requestBody"]).is_valid({"question": "Hi"})
    assert validator(own["responses"]["200"]).is_valid(ask(server).json())
    assert not validator(own["responses"]["200"]).is_valid({})
    assert validator(own["responses"]["4XX"]).is_valid(ask(server, headers={}).json())
    assert set(document["paths"]["/oracle/{model}"]) == {"post", "delete"}


def test_a_dialect_that_fails_to_load_is_named_and_the_others_work(server):
    assert "The broken dialect failed to load: ZeroDivisionError" in server.log.read_text()
    assert server.http.get("/v1/models", headers=KEY).status_code == 200


def app_with(method, path):
    async def measure(_, request):
        return {"length": len(await request.body())}

    registry, dialect = Registry(), Dialect("mine", lambda: [Operation(method, path, "", measure, dict)])
    registry.register(SimpleNamespace(infercore_dialects=hookimpl(lambda: [dialect])))
    return create_app(AsyncLLM(), registry=registry)


@pytest.mark.parametrize(
    ("method", "path", "other"),
    [
        ("POST", "/v1/messages", "POST /v1/messages of the anthropic dialect"),
        ("GET", "/v1/models/mine", "GET /v1/models/{name:path} of the openai dialect"),
        ("POST", "/health", "the server's own /health"),
        ("POST", "/page/{name}", "the server's own /page/"),
    ],
)
def test_a_route_that_clashes_is_refused_with_both_owners(method, path, other):
    with pytest.raises(ConfigError) as refusal:
        app_with(method, path)
    assert f"{method} {path} of the mine dialect clashes with {other}" in str(refusal.value)


async def test_a_route_cannot_read_a_body_past_the_limits():
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app_with("POST", "/raw"))) as client:
        with pytest.raises(RuntimeError, match="Receive channel"):
            await client.post("http://test/raw", content=b"x")
