"""Ollama's own client, against a model that is scripted to reason and call a tool."""

import json
import math

import numpy as np
import ollama
import pydantic
import pytest

from infercore.contract.durations import parse_duration
from tests.support.encoders import MOST_TOKENS, WIDTH, write_encoder
from tests.support.processes import STATEFUL, serving
from tests.support.tools import QUESTION, WEATHER

MODEL = "dummy-stateful"
REPLY = '<think>Ask.</think>One moment.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.fixture(scope="module")
def scripted():
    with serving(*STATEFUL, "--engine-option", f"reply={REPLY}") as server, ollama.Client(server.url) as client:
        yield client


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    added = ("--add-model", f"vectors={write_encoder(tmp_path_factory.mktemp('encoder'))}")
    with serving(tiny_llama, "--served-name", "words", *added, "--threads", 1) as started:
        yield started


@pytest.fixture
def client(server):
    with ollama.Client(server.url) as made:
        yield made


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_trip_with_thinking_and_a_tool(scripted, streams):
    reply = scripted.chat(MODEL, [QUESTION], tools=[WEATHER], think=True, stream=streams)
    parts = list(reply) if streams else [reply]
    names = "thinking", "content"
    said = {name: "".join(part.message[name] or "" for part in parts if name in part.message) for name in names}
    assert said == {"thinking": "Ask.", "content": "One moment."}
    (call,) = [call for part in parts for call in part.message.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Oslo"})
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert (parts[-1].done_reason, parts[-1].eval_count, len(parts) > 1) == ("stop", len(REPLY), streams)
    asked = ollama.Message(role="assistant", content=said["content"], tool_calls=[call])
    counts = [
        scripted.chat(MODEL, [QUESTION, asked, {"role": "tool", "tool_name": "weather", "content": result}])
        for result in ("Rain", "Rain!")
    ]
    assert counts[1].prompt_eval_count == counts[0].prompt_eval_count + 1 > len(QUESTION["content"] + "Oslo")


def test_format_shapes_the_answer(client):
    class Verdict(pydantic.BaseModel):
        wet: bool

    reply = client.chat("words", [QUESTION], format=Verdict.model_json_schema(), options={"seed": 1})
    assert Verdict.model_validate_json(reply.message.content, extra="forbid").wet in (True, False)
    assert client.generate("words", "a", format="json", options={"num_predict": 5}).response.lstrip()[0] == "{"


def test_options_are_the_controls_of_the_other_routes(client, server):
    shared = {"seed": 3, "temperature": 0.9, "top_k": 30, "repeat_penalty": 1.3}
    options = ollama.Options(num_predict=12, num_ctx=4096, **shared)
    same = server.http.post("/v1/chat/completions", json={"messages": [QUESTION], "max_tokens": 12, **shared}).json()
    reply = client.generate("words:latest", QUESTION["content"], options=options)
    assert (reply.model, reply.done_reason) == ("words:latest", "length")
    assert reply.response == same["choices"][0]["message"]["content"]
    assert reply.response == client.chat("words", [QUESTION], options=options).message.content
    assert len(reply.context) == same["usage"]["total_tokens"]
    assert client.generate("words", "b", context=reply.context, options=options).context[:30] == reply.context[:30]
    assert client.generate("words", "abc", raw=True, options=options).prompt_eval_count == 4


def test_embeddings_are_cut_unless_that_is_turned_off(client):
    reply = client.embed("vectors", ["a", "x" * 500])
    assert (np.shape(reply.embeddings), reply.prompt_eval_count) == ((2, WIDTH), 3 + MOST_TOKENS)
    assert client.embeddings("vectors", "a").embedding == pytest.approx(reply.embeddings[0], abs=1e-5)
    assert np.linalg.norm(client.embed("vectors", "a", dimensions=8).embeddings) == pytest.approx(1)
    with pytest.raises(ollama.ResponseError, match="context length"):
        client.embed("vectors", "x" * 500, truncate=False)


def test_the_lists_follow_keep_alive(client, server):
    def loaded():
        return [each.model for each in client.ps().models]

    assert [(each.model, each.details.family) for each in client.list().models] == [
        ("words", "llama"),
        ("vectors", "bert"),
    ]
    client.embed("vectors", "a", keep_alive="1h")
    assert (loaded(), server.cluster()["models"][1]["expires_in"] > 3000) == (["words", "vectors"], True)
    assert (client.generate("words", keep_alive=0).done_reason, loaded()) == ("unload", ["vectors"])
    shown = client.show("words")
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools"], 2048)
    assert (client.show("vectors").capabilities, loaded()) == (["embedding"], ["vectors"])
    assert (client.chat("words").done_reason, loaded()) == ("load", ["words", "vectors"])
    assert [each.status for each in client.pull("words", stream=True)] == ["success"]


def test_curl_needs_no_content_type_and_gets_a_line_for_each_part(server):
    body = json.dumps({"model": "words", "prompt": "a", "options": {"num_predict": 9, "seed": 1}})
    response = server.http.post(
        "/api/generate", content=body, headers={"content-type": "application/x-www-form-urlencoded"}
    )
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in response.content.splitlines()][-2:] == [False, True]
    assert server.http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"model": "llama3.2"}, 404, "This server has: words, vectors"),
        ({"keep_alive": "soon"}, 400, "keep_alive must be"),
        ({"options": {"temperature": -1}}, 400, "temperature"),
        ({"messages": [{"role": "user", "images": [b"png"]}]}, 400, "image"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, 400, "context"),
    ],
)
def test_errors_reach_the_client_as_its_own(client, fields, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as raised:
        list(client.chat(**{"model": "words", "messages": [QUESTION], "stream": True} | fields))
    assert raised.value.status_code == status


@pytest.mark.parametrize(
    ("given", "seconds"),
    [(90, 90), ("90", 90), ("1m30s", 90), ("1.5h", 5400), ("0", 0), ("-1m", math.inf), ("5 min", None), (True, None)],
)
def test_durations(given, seconds):
    assert parse_duration(given) == seconds
