"""Other servers' spellings, unknown fields, the model's names, and routes that a client gets wrong."""

import anthropic
import openai
import pytest

from tests.support.processes import STATEFUL, serving
from tests.support.spied import spied
from tests.support.tools import CITY, CLOCK, WEATHER

CHAT, HI = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
BODIES = {CHAT: HI, "/v1/messages": HI, "/v1/responses": {"input": "Hi"}, "/v1/completions": {"prompt": "Hi"}}
SHAPED = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CLOCK]}}


@pytest.fixture
async def server():
    async with spied() as made:
        yield made


@pytest.mark.parametrize(
    ("fields", "control", "value"),
    [
        ({"n_predict": 3}, "max_tokens", 3),
        ({"n_predict": -1, "max_tokens": -1}, "max_tokens", None),
        ({"n_cmpl": 2}, "n", 2),
        ({"seed": -1}, "seed", None),
        ({"repeat_penalty": 1.2, "repetition_penalty": 1.2, "repeat_last_n": -1}, "repetition_penalty", 1.2),
        ({"dry_penalty_last_n": 64}, "dry_range", 64),
        ({"dry_penalty_last_n": 0}, "dry_range", 1),
        ({"logit_bias": [[5, 1.5], [6, False]]}, "logit_bias", {5: 1.5, 6: -100}),
        ({"json_schema": {"const": 7}}, "response_format", SHAPED),
        ({"guided_json": '{"const": 7}'}, "response_format", SHAPED),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "response_format", SHAPED),
        ({"structured_outputs": {"json": {"const": 7}, "regex": None}}, "response_format", SHAPED),
        ({"structured_outputs": {"choice": ["a"]}}, "choices", ("a",)),
        ({"guided_regex": "a"}, "regex", "a"),
        ({"guided_choice": ["a"]}, "choices", ("a",)),
        ({"add_special_tokens": False}, "add_bos", False),
        ({"thinking_budget_tokens": 5}, "thinking_budget", 5),
        ({"thinking_token_budget": 5}, "thinking_budget", 5),
        ({"reasoning_budget_tokens": -1}, "thinking_budget", None),
        ({"tools": [WEATHER, CLOCK], "tool_choice": ALLOWED}, "tool_choice", ALLOWED),
    ],
)
async def test_another_servers_spelling_sets_our_control(server, fields, control, value):
    await server.post(CHAT, **HI, **fields)
    assert getattr(server.params, control) == value
    assert "x-ignored-fields" not in server.headers


async def test_no_limit_lifts_a_completions_default(server):
    server.say("x" * 40)
    assert (await server.post("/v1/completions", prompt="Hi", max_tokens=-1))["choices"][0]["text"] == "x" * 40


async def test_fields_that_change_no_output_pass_even_a_strict_server():
    idle = {"cache_prompt": True, "verbosity": "low", "mirostat": 0, "mirostat_tau": 5, "repeat_last_n": 64}
    async with spied(strict_fields=True) as server:
        assert (await server.post(CHAT, **HI, **idle))["choices"][0]["message"]["content"] == "Fine."
        begun = [*HI["messages"], {"role": "assistant", "content": "So"}]
        await server.post(CHAT, messages=begun, continue_final_message=True, add_generation_prompt=False)
        assert server.prompt.endswith("So")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"mirostat": 2}),
        (CHAT, {"grammar": 'root ::= "a"'}),
        (CHAT, {"repeat_last_n": 64, "repeat_penalty": 1.1}),
        (CHAT, {"add_generation_prompt": False}),
        (CHAT, {"structured_outputs": {"grammar": "a"}}),
        (CHAT, {"audio": {"voice": "any"}}),
        (CHAT, {"prompt_logprobs": 1}),
        ("/v1/responses", {"n_cmpl": 2}),
        ("/v1/responses", {"conversation": "c"}),
        ("/v1/messages", {"mcp_servers": [{"name": "far"}]}),
    ],
)
async def test_a_field_that_would_change_the_output_is_refused(server, path, fields):
    reply = await server.post(path, 400, **BODIES[path], **fields)
    assert next(iter(fields)) in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
async def test_an_unknown_field_is_named_in_the_reply_and_logged_once(server, caplog, path, stream):
    for _ in range(2):
        await server.post(path, **BODIES[path], stream=stream, novelty=1, **{"a,\r\n\x1bé\ud800": 2})
        assert server.headers["x-ignored-fields"] == "novelty, a%2C%0D%0A%1B%C3%A9%3F"
    assert [record.args for record in caplog.records if record.levelname == "WARNING"] == [
        ("novelty",),
        ("a%2C%0D%0A%1B%C3%A9%3F",),
    ]


async def test_a_field_with_no_name_leaves_the_header_valid(server):
    await server.post(CHAT, **HI, novelty=1, **{"": 1})
    assert server.headers["x-ignored-fields"] == 'novelty, ""'


async def test_unknown_fields_fill_neither_a_header_nor_the_log(server, caplog):
    for batch in range(20):
        await server.post(CHAT, **HI, **{f"{batch}-{index}{'é' * 500}": 1 for index in range(50)})
        assert len(server.headers["x-ignored-fields"]) < 1100
    assert caplog.text.count("infercore ignores") == 256


def test_the_command_takes_several_names_and_can_be_strict():
    names = "--served-name", "claude-*", "--served-name", "local", "--served-name", "other[1m]"
    with serving(*STATEFUL, *names, "--strict-fields") as server:

        def ask(path=CHAT, **fields):
            return server.http.post(path, json=BODIES[path] | {"max_tokens": 1} | fields).json()

        asked = (None, "other[1m]", "claude-next")
        assert [ask(model=name)["model"] for name in asked] == ["local", "other[1m]", "claude-next"]
        for name in ("dummy-stateful", "Claude-next", "claude-" + "x" * 300):
            assert "This server has: local, claude-*, other[1m]" in ask(model=name)["error"]["message"]
        assert ask(novelty=1)["error"]["code"] == "unsupported_parameter"
        assert ask("/v1/responses", tools=[{"type": "web_search"}])["error"]["param"] == "tools.web_search"
        listed = server.http.get("/v1/models").json()
    assert (listed["has_more"], listed["first_id"], listed["last_id"]) == (False, "local", "other[1m]")
    for kind in (openai.types.Model, anthropic.types.ModelInfo):
        assert [kind.model_validate(card).id for card in listed["data"]] == ["local", "other[1m]"]


async def test_a_pattern_alone_leaves_the_model_its_own_name():
    async with spied(served_name=["claude-*"]) as server:
        assert (await server.post(CHAT, **HI))["model"] == "dummy-stateful"
        assert (await server.http.get("/v1/models/claude-next")).json()["max_input_tokens"] == server.context_length


async def test_a_route_without_its_version_is_the_same_route():
    async with spied(api_key="k") as server:
        await server.post("/chat/completions", 401, **HI)
        server.http.headers["authorization"] = "Bearer k"
        for path, body in BODIES.items():
            await server.post(path.removeprefix("/v1"), **body)
        await server.post("/chat/completions", 413, **HI, user="x" * 2**22)
        assert (await server.http.get("/models")).json()["data"]
        metrics = (await server.http.get("/metrics")).text
    assert all(f'route="{CHAT}",status="{status}"}} 1' in metrics for status in (200, 401, 413))


async def test_an_unknown_route_says_what_is_served(server):
    for path, status in (("/v1/v1/messages", 404), ("/v1/models", 405)):
        message = (await server.post(path, status))["error"]["message"]
        assert all(each in message for each in (f"POST '{path}'", f"POST {CHAT}", "GET /v1/models"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [100, 300])
async def test_each_dialect_has_its_own_words_for_a_full_context(stream, length):
    turns = [{"role": "user", "content": "x" * (length - len("user: \nassistant:"))}]
    async with spied(max_context=100) as server:
        error = (await server.post("/v1/messages", 400, messages=turns, stream=stream))["error"]
        assert error["message"] == f"prompt is too long: {max(length, 101)} tokens > 100 maximum"
        for path, body in ((CHAT, {"messages": turns}), ("/v1/responses", {"input": turns})):
            error = (await server.post(path, 400, **body, stream=stream))["error"]
            assert error["message"].startswith("This model's maximum context length is 100 tokens.")
            assert error["code"] == "context_length_exceeded"


async def test_a_responses_schema_is_as_strict_as_it_says(server):
    layout = {"type": "json_schema", "name": "city", "schema": CITY, "strict": True}
    await server.post("/v1/responses", input="Hi", text={"format": layout, "verbosity": "low"}, max_output_tokens=1)
    assert server.params.response_format["json_schema"] == {"schema": CITY, "strict": True}
