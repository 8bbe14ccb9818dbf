"""One server with a model that generates, one that embeds and one that reranks."""

import shutil

import numpy as np
import openai
import pytest

from infercore import LLM
from tests.support.cluster import Cluster, complete, layout
from tests.support.encoders import MOST_TOKENS, TEXTS, write_encoder
from tests.support.hub import small_hub
from tests.support.processes import STATEFUL, error_of, infercore, serving, wait_until

ONE_THREAD = ("--threads", 1)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("reranker"), reranks=True)


@pytest.fixture(scope="module")
def server(tiny_llama, encoder, reranker):
    added = ("--add-model", f"vectors={encoder}", "--add-model", f"ranks={reranker}", "--add-model", "gone=/no/such")
    with serving(tiny_llama, "--served-name", "words", *added, *ONE_THREAD) as started:
        yield started


def states(server):
    return {each["name"]: each["state"] for each in server.cluster()["models"]}


def test_openais_client_gets_what_python_gets_in_each_form(server, encoder):
    with LLM(encoder) as llm:
        expected, short, ids = llm.embed(TEXTS), llm.embed(TEXTS, dimensions=8), [*map(llm.tokenize, TEXTS)]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        for request, vectors in [
            ({"input": TEXTS}, expected),  # the client asks for base64
            ({"input": TEXTS[0], "encoding_format": "float"}, expected[:1]),
            ({"input": ids[1]}, expected[1:2]),
            ({"input": ids}, expected),
            ({"input": TEXTS, "dimensions": 8}, short),
        ]:
            reply = client.embeddings.create(model="vectors", **request)
            np.testing.assert_allclose([each.embedding for each in reply.data], vectors, atol=1e-5)
    assert (reply.model, reply.usage.total_tokens) == ("vectors", sum(map(len, ids)))
    assert [each.index for each in reply.data] == [*range(len(TEXTS))]


def test_a_request_that_names_no_model_gets_one_that_can_answer_it(server, reranker):
    with LLM(reranker) as llm:
        expected = llm.rerank("Which?", TEXTS, top_n=2, truncate=True)
    body = {"query": "Which?", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2, "return_documents": True}
    reply = server.http.post("/v1/rerank", json=body | {"truncate": True}).json()
    assert reply["model"] == "ranks"
    assert reply["results"] == [
        {"index": each.index, "relevance_score": pytest.approx(each.score), "document": {"text": each.document}}
        for each in expected
    ]
    assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).json()["model"] == "words"


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/embeddings", {"input": ["a", "x" * MOST_TOKENS]}, 400, "input[1] has 50 tokens"),
        ("/v1/embeddings", {"input": []}, 400, "input is empty"),
        ("/v1/embeddings", {"input": ["a"] * 4097}, 400, "the limit is 4096"),
        ("/v1/embeddings", {"input": "a", "model": "words"}, 400, "needs an embedding model"),
        ("/v1/completions", {"prompt": "a", "model": "ranks"}, 400, "is a reranker"),
        ("/v1/rerank", {"query": "a", "documents": [7]}, 400, "documents[0]"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "This server has: words, vectors, ranks."),
        ("/v1/completions", {"prompt": "a", "model": "gone"}, 500, "/no/such"),
    ],
)
def test_errors_say_what_is_wrong(server, path, body, status, message):
    response = server.http.post(path, json=body)
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True), response.text


def test_each_view_shows_each_model(server):
    server.http.post("/v1/embeddings", json={"input": "a"}).raise_for_status()
    listed = {each["id"]: each["task"] for each in server.http.get("/v1/models").json()["data"]}
    assert listed == {"words": "generate", "vectors": "embed", "ranks": "rerank"}
    assert server.http.get("/v1/models/vectors").json()["max_model_len"] == MOST_TOKENS
    assert (states(server)["vectors"], states(server)["gone"]) == ("loaded", "failed")
    assert 'infercore_model_loaded{model="vectors"} 1.0' in server.http.get("/metrics").text
    rows = [line.split()[:3] for line in infercore("status", "--url", server.url).stdout.splitlines()]
    assert ["vectors", "embed", "loaded"] in rows


def test_an_encoder_can_be_the_only_model(encoder):
    with serving("-m", encoder, *ONE_THREAD) as server:
        assert server.http.post("/v1/embeddings", json={"input": "a"}).json()["model"] == str(encoder)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 400


@pytest.mark.slow
def test_on_demand_offers_what_is_pulled_and_a_request_can_neither_download_nor_name_a_path(tmp_path, encoder):
    with small_hub(encoder) as hub, serving("--on-demand", "--keep-alive", "1s", env=hub.env_for(tmp_path)) as server:

        def status_of(model):
            return server.http.post("/v1/embeddings", json={"input": "a", "model": model}).status_code

        assert [*map(status_of, ["org/tiny", str(encoder), "../org/tiny"])] == [404] * 3
        assert server.http.post("/api/pull", json={"model": "org/tiny"}).status_code == 404
        assert (hub.requests, server.http.get("/v1/models").json()["data"]) == ([], [])
        assert infercore("pull", "org/tiny", env=hub.env_for(tmp_path)).returncode == 0
        hub.requests.clear()
        assert status_of("org/tiny") == 200
        wait_until(lambda: states(server) == {"org/tiny": "unloaded"})
        next((tmp_path / "hub").rglob("model.safetensors")).unlink()
        assert (status_of("org/tiny"), hub.requests) == (500, [])
        shutil.rmtree(tmp_path / "hub")
        assert server.http.get("/v1/models").json()["data"] == []


@pytest.mark.slow
def test_with_nodes_the_first_model_uses_them_and_the_others_run_on_the_head(tiny_llama, encoder):
    with Cluster() as cluster:
        node = cluster.node("a", *ONE_THREAD)
        server = cluster.head([node], tiny_llama, "--split", "1,3", "--add-model", f"vectors={encoder}", *ONE_THREAD)
        assert (layout(server)[1], bool(complete(server, {"prompt": "a", "seed": 1}))) == (("a", 1, 3), True)
        node.kill()
        assert server.http.post("/v1/embeddings", json={"input": "a", "model": "vectors"}).status_code == 200


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--add-model", "a=x", "--add-model", "A=y"], "Two models are called"),
        (["--keep-alive", "soon"], "--keep-alive takes"),
        (["other"], "Give one first model"),
    ],
)
def test_bad_options_are_refused_at_once(arguments, message):
    assert message in error_of(infercore("serve", "--port", 0, *STATEFUL, *arguments))
