"""The tools and the store of the Responses API."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from infercore.server import store
from infercore.server.openai.tools import InputStream
from tests.support.spied import spied

PATH, GO = "/v1/responses", {"role": "user", "content": "Go."}
RUN = {"type": "function", "name": "run", "parameters": {"type": "object"}, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR}
GROUP = {"type": "namespace", "name": "far", "description": "On another machine.", "tools": [RUN, PATCH]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
TOOLS = [RUN, PATCH, GROUP, SEARCH, {"type": "web_search"}]
EVENT = TypeAdapter(ResponseStreamEvent)
TEXT = 'é "😀"\n\\u0041\t'

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
async def server():
    async with spied() as made:
        yield made


async def respond(server, stream, **body):
    """Return the response, which has been checked against the official types, as any events have."""
    reply = await server.post(PATH, stream=stream, **body)
    server.events = [EVENT.validate_python(event) for event in reply] if stream else []
    Response.model_validate(response := reply[-1]["response"] if stream else reply)
    return response


async def test_every_tool_that_the_client_runs_is_offered_as_a_function(server):
    await respond(server, False, input="Go.", tools=TOOLS)
    assert server.offered == ["run", "patch", "far__run", "far__patch", "tool_search"]
    assert (server.prompt.count("On another machine."), server.prompt.count("[a-z]+")) == (1, 2)
    assert server.headers["x-ignored-fields"] == "tools.web_search"


@both_ways
@pytest.mark.parametrize(
    ("function", "arguments", "item"),
    [
        ("far__run", {"a": 1}, {"type": "function_call", "namespace": "far", "name": "run", "arguments": '{"a": 1}'}),
        ("patch", {"input": TEXT}, {"type": "custom_tool_call", "name": "patch", "input": TEXT}),
        ("far__patch", {"input": "a"}, {"type": "custom_tool_call", "namespace": "far", "name": "patch", "input": "a"}),
        ("tool_search", {"q": "a"}, {"type": "tool_search_call", "execution": "client", "arguments": {"q": "a"}}),
    ],
)
async def test_a_call_comes_in_its_tools_form_and_goes_back_as_it_was_written(
    server, stream, function, arguments, item
):
    server.call(function, **arguments)
    (call,) = (await respond(server, stream, input=[GO], tools=TOOLS))["output"]
    assert call == item | {"id": call["id"], "call_id": call["call_id"], "status": "completed"}
    deltas = "".join(event.delta for event in server.events if event.type.endswith(".delta"))
    assert deltas == (item.get("input", item.get("arguments")) if stream and "name" in item else "")
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "It worked."}
    await respond(server, stream, input=[GO, call, result], tools=TOOLS)
    assert json.dumps({"name": function, "arguments": arguments}, ensure_ascii=False) in server.prompt
    assert "It worked." in server.prompt


@pytest.mark.parametrize("key", ["input", "misnamed"])
@pytest.mark.parametrize("is_ascii", [False, True])
def test_a_custom_tools_input_is_the_same_wherever_its_arguments_are_cut(key, is_ascii):
    arguments, stream = json.dumps({key: TEXT}, ensure_ascii=is_ascii), InputStream()
    pieces = [stream.more(arguments[:end], is_whole=False) for end in range(len(arguments))]
    assert "".join(pieces) == TEXT * (key == "input")
    assert "".join(pieces) + stream.more(arguments, is_whole=True) == TEXT


async def test_a_deferred_tool_waits_for_a_search_if_the_client_has_one(server):
    later = GROUP | {"tools": [RUN | {"defer_loading": True}]}
    found = {"type": "tool_search_output", "call_id": "1", "tools": [later]}
    for items, tools, offered in (
        ([], [later, SEARCH], ["tool_search"]),
        ([found, found], [later, SEARCH], ["tool_search", "far__run"]),
        ([], [later, {"type": "tool_search"}], ["far__run"]),
        ([{"type": "additional_tools", "role": "developer", "tools": [PATCH]}], [], ["patch"]),
    ):
        await respond(server, False, input=[GO, *items], tools=tools)
        assert server.offered == offered


async def test_a_choice_names_tools_in_their_own_form(server):
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}, TOOLS[-1]]}
    function = {"type": "function", "function": {"name": "patch"}}
    await respond(server, False, input="Go.", tools=TOOLS, tool_choice=allowed)
    assert server.params.tool_choice["allowed_tools"] == {"mode": "auto", "tools": [function]}
    await respond(server, False, input="Go.", tools=TOOLS, tool_choice=allowed["tools"][0], max_output_tokens=1)
    assert server.params.tool_choice == function
    await server.post(PATH, 400, input="Go.", tools=TOOLS, tool_choice={"type": "web_search"})


@both_ways
async def test_a_stored_response_stands_for_its_conversation_and_its_items(server, stream):
    server.say('<think>Hm.</think>Wait.<tool_call>[{"name": "run", "arguments": {}}]</tool_call>')
    first = await respond(server, stream, input=[GO], instructions="Only now.", tools=[RUN])
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"], "output": "Ran."}
    server.say("Done.")
    await respond(server, stream, input=[GO, *first["output"], result])
    expected = server.prompt
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    await respond(server, stream, input=[GO, *references[:-1], {"id": references[-1]["id"]}, result])
    assert server.prompt == expected
    second = await respond(server, stream, input=[result], previous_response_id=first["id"])
    assert (server.prompt, second["previous_response_id"]) == (expected, first["id"])
    await respond(server, stream, input="More.", previous_response_id=second["id"])
    assert all(text in server.prompt for text in ("Go.", "Wait.", "Ran.", "Done.", "More."))


async def test_a_response_is_not_stored_if_the_client_says_so(server):
    response = await respond(server, False, input="Go.", store=False)
    error = (await server.post(PATH, 400, input="Go.", previous_response_id=response["id"]))["error"]
    assert error["code"] == "previous_response_not_found"
    error = (await server.post(PATH, 400, input=[{"type": "item_reference", "id": response["output"][0]["id"]}]))[
        "error"
    ]
    assert (error["code"], "store set to false" in error["message"]) == ("item_not_found", True)


async def test_the_store_is_bounded_in_bytes_and_drops_the_least_recently_used(server, monkeypatch):
    monkeypatch.setattr(store, "SHELF_BYTES", 4000)
    used, unused = [await respond(server, False, input="x" * 1000) for _ in range(2)]
    await respond(server, False, input="Go.", previous_response_id=used["id"], store=False)
    await respond(server, False, input="x" * 1000)
    await server.post(PATH, 400, input="Go.", previous_response_id=unused["id"])
    await server.post(PATH, input=[GO, {"id": unused["output"][0]["id"]}, GO], previous_response_id=used["id"])


async def test_references_cannot_make_a_request_larger_than_a_body(server):
    server.say("x" * 1100)
    (item,) = (await respond(server, False, input="Go."))["output"]
    await server.post(PATH, 413, input=[{"id": item["id"]}] * 4000)
