"""The official client against a real `infercore serve`, on the ONNX engine."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.checkpoints import BOS
from tests.support.processes import STATEFUL, serving

# The client marks its completions method as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"model": "tiny", "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def client(tiny_llama):
    arguments = "--model", tiny_llama, "--dtype", "float32", "--served-name", "tiny", "--api-key", "secret"
    with serving(*arguments, "--threads", 1) as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as client:
            yield client
        assert "hello" not in server.log.read_text()
        assert "secret" not in server.log.read_text()


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").id == "tiny"


def test_a_chat_streams_what_it_returns_whole(client):
    request = {"messages": HELLO, "max_tokens": 30, "n": 2, "seed": 5, "logprobs": True, "top_logprobs": 3, **ENDLESS}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == choice.message.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [piece.finish_reason for piece in own if piece.finish_reason] == [choice.finish_reason] == ["length"]
        streamed = [entry for piece in own if piece.logprobs for entry in piece.logprobs.content]
        assert [entry.bytes for entry in streamed] == [entry.bytes for entry in choice.logprobs.content]
        assert [len(entry.top_logprobs) for entry in streamed] == [3] * 30
    assert whole.choices[0].message.content != whole.choices[1].message.content
    prompt_tokens = 1 + len("[user]hello[assistant]")  # one BOS, though the template and the tokenizer both have one
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (prompt_tokens, 60)
    assert last.usage.total_tokens == whole.usage.total_tokens == prompt_tokens + 60
    assert last.usage.prompt_tokens_details.cached_tokens == prompt_tokens - 1


def test_completions_stream_what_they_return_whole(client):
    request = {"prompt": ["one", "two"], "n": 2, "seed": 1, "echo": True, "logprobs": 1, **ENDLESS}
    whole = client.completions.create(**request)
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert [choice.text[:3] for choice in whole.choices] == ["one", "one", "two", "two"]
    assert whole.usage.completion_tokens == 4 * 16
    for choice in whole.choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [token for piece in own for token in piece.logprobs.tokens] == choice.logprobs.tokens


def test_a_prompt_is_scored_the_same_when_it_is_cached(client):
    request = {"model": "tiny", "prompt": "score me", "echo": True, "logprobs": 1, "max_tokens": 0}
    first, second = (client.completions.create(**request).choices[0] for _ in range(2))
    assert first.text == "score me"
    assert first.logprobs.tokens == ["<s>", *"score me"]
    assert first.logprobs.text_offset == [0, *range(8)]
    assert first.logprobs.token_logprobs[0] is None
    assert max(first.logprobs.token_logprobs[1:]) < 0
    assert second.logprobs.token_logprobs[1:] == pytest.approx(first.logprobs.token_logprobs[1:], abs=1e-4)


def test_token_ids_are_a_prompt(client):
    ids = [BOS, ord("a") - ord("!")]  # the byte-level alphabet begins at "!"
    answers = [client.completions.create(prompt=prompt, **ENDLESS).choices[0].text for prompt in ("a", ids, [ids])]
    assert answers == [answers[0]] * 3


def test_sixteen_clients_get_what_they_get_alone(client):
    def ask(index):
        return client.completions.create(prompt=f"{index} " * (index + 1), max_tokens=40, **ENDLESS).choices[0].text

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(ask, range(16))) == [ask(index) for index in range(16)]


def test_errors_arrive_as_the_clients_own_classes(client):
    with pytest.raises(openai.NotFoundError, match="This server has: tiny"):
        client.chat.completions.create(model="gpt-4", messages=HELLO)
    with pytest.raises(openai.BadRequestError, match="you requested 3001 tokens") as raised:
        client.completions.create(model="tiny", prompt="x" * 3000)
    assert (raised.value.param, raised.value.code) == ("prompt", "context_length_exceeded")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_the_stream_helper_assembles_characters_and_stops():
    with (
        serving(*STATEFUL, "--engine-option", "reply=你好 😀 STOP more") as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client,
    ):
        for stop, text in ((None, "你好 😀 STOP more"), (["TOP"], "你好 😀 S")):
            with client.chat.completions.stream(model="dummy-stateful", messages=HELLO, stop=stop) as stream:
                (choice,) = stream.get_final_completion().choices
            assert (choice.message.content, choice.finish_reason) == (text, "stop")
