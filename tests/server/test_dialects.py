"""Megatron's route, FauxPilot's, and those for tokens."""

import pytest

from tests.support.checkpoints import BOS, EOS
from tests.support.processes import serving


@pytest.fixture(scope="module")
def http(tiny_llama):
    with serving("--model", tiny_llama, "--dtype", "float32", "--threads", 1, "--api-key", "secret") as server:
        server.http.headers["authorization"] = "Bearer secret"
        yield server.http


def call(http, path, method="POST", **body):
    response = http.request(method, path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def megatron(http, **body):
    return call(http, "/api", "PUT", **body)


def test_megatron_is_the_same_request_as_a_completion(http):
    prompts, shared = ["one", "and two"], {"top_k": 5, "ignore_eos": True, "presence_penalty": 1}
    reply = megatron(http, prompts=prompts, tokens_to_generate=6, logprobs=True, random_seed=3, top_p=0.0, **shared)
    choices = call(http, "/v1/completions", prompt=prompts, max_tokens=6, logprobs=0, echo=True, seed=3, **shared)
    for index, choice in enumerate(choices["choices"]):
        assert reply["text"][index] == choice["text"]
        assert reply["segments"][index][:-6] == ["<s>", *prompts[index]]
        assert reply["logprobs"][index] == pytest.approx(choice["logprobs"]["token_logprobs"][1:], abs=1e-3)
        assert len(reply["logprobs"][index]) == len(reply["segments"][index]) - 1


def test_megatron_has_its_own_defaults_and_can_only_score(http):
    first, second = (megatron(http, prompts=[""], add_BOS=True, ignore_eos=True, random_seed=-1) for _ in range(2))
    assert (len(first["segments"][0]), first["logprobs"]) == (1 + 64, None)
    assert first["text"] != second["text"]
    assert megatron(http, prompts=["abc"], tokens_to_generate=0, logprobs=True)["text"] == ["abc"]


def test_neighbours_are_each_prompts_documents(http):
    neighbours = [["near", [64, 65], "x" * 3000], []]
    reply = megatron(http, prompts=["ab", "ab"], tokens_to_generate=0, logprobs=True, neighbours=neighbours)
    assert (reply["documents_used"], reply["segments"]) == ([2, 0], [["<s>", "a", "b"]] * 2)
    same = call(http, "/v1/completions", prompt="ab", max_tokens=0, logprobs=0, echo=True, documents=neighbours[0])
    assert same["documents_used"] == 2
    assert same["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(reply["logprobs"][0], abs=1e-3)
    assert reply["logprobs"][0] != pytest.approx(reply["logprobs"][1], abs=1e-3)


@pytest.mark.parametrize(
    "body", [{"prompts": []}, {"prompts": ["a"] * 129}, {"prompts": [""]}, {"beam_width": 99}, {"neighbours": [[], []]}]
)
def test_megatrons_errors_have_an_error_status(http, body):
    assert http.put("/api", json={"prompts": ["a"]} | body).status_code == 400


def test_an_echo_has_an_entry_for_the_end_token_since_evaluators_drop_the_last(http):
    reply = call(http, "/v1/completions", prompt="ab", max_tokens=1, logprobs=1, echo=True, logit_bias={EOS: 100})
    (choice,) = reply["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["<s>", "a", "b", "</s>"])


@pytest.mark.parametrize("engine", ["codegen", "copilot-codex"])
def test_an_editor_gets_a_token_and_completes_with_it(http, engine):
    assert http.get("/copilot_internal/v2/token", headers={"authorization": "token other"}).status_code == 401
    token = http.get("/copilot_internal/v2/token", headers={"authorization": "token secret"}).json()
    assert (token["token"], token["refresh_in"] < token["expires_at"]) == ("secret", True)
    plain = {"prompt": "def f(", "temperature": 0, "top_p": 1, "n": 1, "stop": ["\n\n"], "logprobs": 2}
    own = {"model": "fastertransformer", "suffix": "\n", "nwo": "a/b", "extra": {"language": "python"}}
    reply = call(http, f"/v1/engines/{engine}/completions", **plain, **own)
    assert reply["choices"][0]["text"] == call(http, "/v1/completions", **plain)["choices"][0]["text"]


def test_tokens_go_there_and_back_even_past_the_context(http):
    text = "é😀</s>" + "x" * 3000
    reply = call(http, "/tokenize", prompt=text)
    assert (reply["tokens"][0], reply["count"], reply["max_model_len"]) == (BOS, 3008, 2048)
    assert call(http, "/detokenize", tokens=reply["tokens"]) == {"prompt": f"<s>{text}"}
    assert call(http, "/tokenize", prompt="a", add_special_tokens=False)["tokens"] == [64]
    chat = {"messages": [{"role": "user", "content": "Hi"}], "documents": ["A fact."]}
    reply = call(http, "/v1/chat/completions", **chat, max_tokens=1)
    assert (reply["usage"]["prompt_tokens"], reply["documents_used"]) == (call(http, "/tokenize", **chat)["count"], 1)
    assert http.post("/detokenize", json={"tokens": [9999]}).status_code == 400
