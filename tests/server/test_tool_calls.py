"""The official clients, against a model that is scripted to reason and then to call two tools."""

import json

import anthropic
import openai
import pydantic
import pytest

from tests.support.processes import STATEFUL, serving
from tests.support.tools import CITY, CLOCK, QUESTION, WEATHER

MODEL = "dummy-stateful"
CALLS = '[{"name": "weather", "arguments": {"city": "Oslo"}}, {"name": "clock", "arguments": {}}]'
REPLY = f"<think>Ask.</think>One moment.<tool_call>{CALLS}</tool_call>"
EXPECTED = [("weather", {"city": "Oslo"}), ("clock", {})]
# What the model must be given once the calls have been answered.
HISTORY = (
    f"user: {QUESTION['content']}\nassistant: One moment.\n<tool_call>{CALLS}</tool_call>\n"
    "user: Here is what came back: Rain\nHere is what came back: Noon\n\n"
    "If that is enough, write a short reply in plain English (or in the language of my question).\nassistant:"
)
RESULTS = ("Rain", "Noon")

pytestmark = pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])


class Verdict(pydantic.BaseModel):
    wet: bool


@pytest.fixture(scope="module")
def server():
    with serving(*STATEFUL, "--engine-option", f"reply={REPLY}", "--api-key", "secret") as started:
        yield started


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", max_retries=0) as made:
        yield made


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0) as made:
        yield made


def test_a_round_trip_by_chat_completions(client, streams):
    def ask(messages, **fields):
        request = {"model": MODEL, "messages": messages, **fields}
        if not streams:
            return client.chat.completions.create(**request)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    (choice,) = ask([QUESTION], tools=[WEATHER, CLOCK]).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("Ask.", "One moment.", "tool_calls")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == EXPECTED
    assert not streams or [call.index for call in calls] == [0, 1]
    assert calls[0].id != calls[1].id
    results = [{"role": "tool", "tool_call_id": c.id, "content": r} for c, r in zip(calls, RESULTS, strict=True)]
    final = ask([QUESTION, message, *results], extra_body={"choices": ["Wet."]})
    assert (final.choices[0].message.content, final.usage.prompt_tokens) == ("Wet.", len(HISTORY))
    assert len(ask([QUESTION], tools=[WEATHER, CLOCK], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert ask([QUESTION], tools=[CLOCK]).choices[0].message.content == REPLY.partition("</think>")[2]


def test_a_round_trip_by_responses(client, streams):
    def ask(items, **fields):
        if not streams:
            return client.responses.parse(model=MODEL, input=items, **fields)
        with client.responses.stream(model=MODEL, input=items, **fields) as stream:
            events = list(stream)
            response = stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
        return response

    first = ask([QUESTION], tools=[{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)])
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text, first.status) == ("Ask.", "One moment.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == EXPECTED
    pairs = zip(calls, RESULTS, strict=True)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": text} for call, text in pairs]
    said = [item.to_dict(warnings=False) for item in first.output]
    final = ask([QUESTION, *said, *results], text_format=Verdict)
    assert (type(final.output_parsed), final.usage.input_tokens) == (Verdict, len(HISTORY))


def test_a_response_that_is_cut_off_is_incomplete(client, streams):
    answer = client.responses.create(model=MODEL, input="Hi", max_output_tokens=9, stream=streams)
    response = list(answer)[-1].response if streams else answer
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def say(claude, streams, messages, **fields):
    request = {"model": MODEL, "max_tokens": 500, "messages": messages} | fields
    if not streams:
        return claude.messages.create(**request)
    with claude.messages.stream(**request) as stream:
        return stream.get_final_message()


def test_a_round_trip_by_anthropics_messages(claude, streams):
    tools = [{"name": "weather", "input_schema": CITY}, {"name": "clock", "input_schema": {"type": "object"}}]
    first = say(claude, streams, [QUESTION], tools=tools, system="Be brief.")
    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Ask.", "One moment.", "tool_use")
    assert [(call.name, call.input) for call in calls] == EXPECTED
    count = claude.messages.count_tokens(model=MODEL, messages=[QUESTION], tools=tools, system="Be brief.")
    assert (prompt_tokens(first), first.usage.output_tokens) == (count.input_tokens, len(REPLY))
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": r} for c, r in zip(calls, RESULTS, strict=True)]
    turns = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    final = say(claude, streams, turns, output_config={"format": {"type": "json_schema", "schema": {"const": 7}}})
    assert (final.content[0].text, final.stop_reason, prompt_tokens(final)) == ("7", "end_turn", len(HISTORY))
    forced = say(claude, streams, [QUESTION], tools=tools[:1], tool_choice={"type": "tool", "name": "weather"})
    assert [block.name for block in forced.content] == ["weather"]


def test_anthropics_endings_prefill_and_errors(claude, streams):
    stopped = say(claude, streams, [QUESTION], stop_sequences=["zz", "mom"])
    assert (stopped.content[-1].text, stopped.stop_reason, stopped.stop_sequence) == ("One ", "stop_sequence", "mom")
    begun = say(claude, streams, [QUESTION, {"role": "assistant", "content": " It"}], max_tokens=3)
    assert (begun.stop_reason, prompt_tokens(begun)) == (
        "max_tokens",
        len(f"user: {QUESTION['content']}\nassistant: It"),
    )
    with pytest.raises(anthropic.BadRequestError, match="no image") as raised:
        say(claude, streams, [{"role": "user", "content": [{"type": "image", "source": {}}]}])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        say(claude.with_options(api_key="wrong"), streams, [QUESTION])
