import json

import pytest

from tests.support.processes import STATEFUL, serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8}, TEXT: {"prompt": "hi"}}


@pytest.fixture(scope="module")
def http():
    with serving(*STATEFUL, "--max-context", 200, "--allow-origin", "https://app.example") as server:
        yield server.http


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def answer(http, **changes):
    response = http.post(CHAT, json=VALID[CHAT] | changes)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("path", "changes", "param"),
    [
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", ""]}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": [9999]}, "prompt"),
        (TEXT, {"prompt": [{"role": "user", "content": "hi"}]}, "prompt"),
        (TEXT, {"prompt": "\ud800"}, "prompt"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": "hi"}, "messages"),
        (CHAT, {"messages": [{"role": "robot", "content": "hi"}]}, "messages[0].role"),
        (CHAT, said(None), "messages[0].content"),
        (CHAT, said([{"type": "text"}]), "messages[0].content[0]"),
        (CHAT, said([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0]"),
        (CHAT, said("x" * 300) | {"stream": True}, "messages"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": 10**400}, "temperature"),
        (CHAT, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 9}, "max_tokens"),
        (CHAT, {"n": 10**6}, "n"),
        (CHAT, {"stop": ["x"] * 17}, "stop"),
        (CHAT, {"stop": {"a": 1}}, "stop"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"presence_penalty": 2.5}, "presence_penalty"),
        (CHAT, {"logit_bias": {"9999": 5}}, "logit_bias"),
        (CHAT, {"logit_bias": {"a": 5}}, "logit_bias"),
        (CHAT, {"documents": [[9999]]}, "documents"),
        (CHAT, {"regex": "("}, "regex"),
        (CHAT, {"regex": "a", "choices": ["a"]}, "choices"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"min_tokens": 9}, "min_tokens"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"logit_processors": {"absent": 1}}, "logit_processors"),
        (TEXT, {"tools": [{"name": "f"}]}, "tools"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f g"}}]}, "tools"),
        (CHAT, {"typical_p": 0.5}, "typical_p"),
    ],
)
def test_a_bad_field_is_named(http, path, changes, param):
    response = http.post(path, content=json.dumps(VALID[path] | changes))
    assert response.status_code == 400
    assert response.json()["error"]["param"] == param
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert answer(http)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        pytest.param(b"", 400, "not valid JSON", id="empty"),
        pytest.param(b"\xff\xfe\xfd", 400, "not valid JSON", id="binary"),
        pytest.param(b"[]", 400, "JSON object", id="list"),
        pytest.param(b'{"prompt": "a", "top_p": NaN}', 400, "NaN", id="nan"),
        pytest.param(b'{"user":' + b"[" * 32 + b"]" * 32 + b"}", 400, "32 levels", id="deep"),
        pytest.param(b"[" * 100_000, 400, "32 levels", id="bottomless"),
        pytest.param(b"[" * (2**18 + 1), 413, "limit is 262144", id="brackets"),
        pytest.param(b"," * (2**20 + 1), 413, "limit is 1048576", id="commas"),
        pytest.param(b'{"user":[%sNaN]}' % (b"0," * 70_000), 400, "NaN", id="many values"),
        pytest.param(b" " * (4 * 2**20 + 1), 413, "4194304 bytes", id="large"),
        pytest.param([b" " * 2**20] * 5, 413, "4194304 bytes", id="large and chunked"),
    ],
)
def test_a_bad_body_is_refused(http, body, status, message):
    response = http.post(TEXT, content=body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_other_routes_and_methods_get_the_same_shape_of_error(http):
    for response, status in ((http.get("/v1/images"), 404), (http.get(CHAT), 405)):
        assert response.status_code == status
        assert set(response.json()["error"]) == {"message", "type", "param", "code"}


def test_fields_that_ask_for_nothing_change_nothing(http):
    neutral = {"frequency_penalty": 0.0, "tools": [], "user": "me", "stop": None, "seed": None, "model": None}
    assert answer(http, **neutral) == answer(http, model="dummy-stateful") == answer(http)
    assert answer(http, max_tokens=None, max_completion_tokens=8) == answer(http)
    assert len(answer(http, max_tokens=None)) == 200 - len("user: hi\nassistant:")


def test_every_text_part_is_used(http):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    assert answer(http, **said(parts)) == answer(http, **said("one\ntwo")) != answer(http, **said("one"))


def test_a_history_with_tool_calls_is_accepted(http):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "42"},
        {"role": "user", "content": "And?"},
    ]
    assert answer(http, messages=messages)


def test_a_stream_ends_with_its_reason_and_done(http):
    response = http.post(CHAT, json=VALID[CHAT] | {"stream": True})
    *_, last, done, rest = response.text.split("\n\n")
    assert response.headers["content-type"] == "text/event-stream"
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
    assert (done, rest) == ("data: [DONE]", "")


def test_only_our_own_and_the_named_origins_are_served(http):
    def post(origin, **headers):
        return http.post(TEXT, json=VALID[TEXT], headers={"origin": origin, **headers})

    assert post("https://app.example").headers["access-control-allow-origin"] == "https://app.example"
    assert post(str(http.base_url).rstrip("/")).status_code == 200
    for origin in ("https://other.example", "null", "http://127.0.0.1:1", "http://["):
        assert post(origin).status_code == 403
    assert post("http://rebound.example", host="rebound.example").status_code == 403
