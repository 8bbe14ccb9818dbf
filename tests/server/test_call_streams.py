"""A call's arguments are sent as they are written, and one that never ends is closed."""

import json

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from pydantic import TypeAdapter

from tests.support.spied import spied

GO, TEXT = [{"role": "user", "content": "Go."}], "word " * 300
BODIES = {
    "/v1/chat/completions": {"messages": GO, "tools": [{"name": "write"}]},
    "/v1/responses": {"input": GO, "tools": [{"name": "write"}]},
    "/v1/messages": {"messages": GO, "tools": [{"name": "write", "input_schema": {}}]},
}
CHAT, RESPONSES, MESSAGES = BODIES
BROKEN = '<tool_call>[{"name": "write", "arguments": {"input": "half of it'


@pytest.fixture
async def server():
    async with spied() as made:
        yield made


def pieces_of(path, events):
    if path == CHAT:
        deltas = [ChatCompletionChunk.model_validate(event).choices[0].delta for event in events]
        first, *rest = [call for delta in deltas for call in delta.tool_calls or ()]
        assert (first.function.name, {(each.id, each.function.name) for each in rest}) == ("write", {(None, None)})
        return [each.function.arguments for each in (first, *rest)]
    if path == RESPONSES:
        return [event["delta"] for event in events if event["type"] == "response.function_call_arguments.delta"]
    typed = TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    return [event.delta.partial_json for event in typed if event.type == "content_block_delta"]


@pytest.mark.parametrize("path", BODIES)
async def test_long_arguments_come_in_pieces(server, path):
    server.call("write", input=TEXT)
    pieces = pieces_of(path, await server.post(path, **BODIES[path], stream=True))
    assert json.loads("".join(pieces)) == {"input": TEXT}
    assert max(map(len, pieces)) < 50


async def test_a_broken_call_is_closed_in_a_stream_and_then_comes_as_text(server):
    server.say(BROKEN)
    events = await server.post(MESSAGES, **BODIES[MESSAGES], stream=True)
    edges = [(each["type"], each["index"]) for each in events if "index" in each and "delta" not in each]
    assert edges == [(f"content_block_{edge}", index) for index in (0, 1) for edge in ("start", "stop")]
    assert events[-2]["delta"]["stop_reason"] == "end_turn"
    events = await server.post(RESPONSES, input=GO, tools=[{"type": "custom", "name": "write"}], stream=True)
    call, text = done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert (call["status"], call["input"], text["content"][0]["text"]) == ("incomplete", "", BROKEN)
    assert done == events[-1]["response"]["output"]
    await server.post(RESPONSES, input=GO, previous_response_id=events[-1]["response"]["id"])
    assert server.prompt.count("write") == 1


async def test_a_broken_call_is_only_text_in_a_whole_reply(server):
    server.say(BROKEN)
    chat, response, message = [await server.post(path, **body) for path, body in BODIES.items()]
    assert chat["choices"][0]["message"] == {"role": "assistant", "content": BROKEN, "refusal": None}
    assert [item["content"][0]["text"] for item in response["output"]] == [BROKEN]
    assert message["content"] == [{"type": "text", "text": BROKEN}]
