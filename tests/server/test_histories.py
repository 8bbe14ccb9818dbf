"""An agent sends its history again with every turn, so nothing in one may be refused for good."""

import json

import anthropic
import pytest

from infercore.server.media import without_media
from tests.support.spied import spied

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
GO, NOTE = {"role": "user", "content": "Go."}, "[Left out: image. You can read only text.]"
KEYS = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}


@pytest.fixture
async def server():
    async with spied() as made:
        yield made


def tool(name, **more):
    return {"name": name, "input_schema": {"type": "object"}, **more}


def image(path, size=8):
    url = f"data:image/png;base64,{'A' * size}"
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        RESPONSES: {"type": "input_image", "image_url": url},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * size}},
    }[path]


def round_trip(path, content):
    return {
        CHAT: [
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": content},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": content},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]},
        ],
    }[path]


@pytest.mark.parametrize("path", KEYS)
async def test_a_tool_result_may_hold_anything(server, path):
    parts = [{"type": "text", "text": "cut \ud83d"}, image(path), {"type": "hologram"}]
    parts += [{"type": "tool_reference", "tool_name": "later"}]
    parts += [{"type": "search_result", "title": "T", "source": "s", "content": [{"type": "text", "text": "found"}]}]
    await server.post(path, **{KEYS[path]: [GO, *round_trip(path, parts)]})
    expected = (
        f"cut \ufffd\n{NOTE}\n{NOTE.replace('image', 'hologram')}\nThe tool later is now available.\nT (s)\nfound"
    )
    assert expected in server.prompt


@pytest.mark.parametrize("path", KEYS)
async def test_a_users_image_is_refused_only_as_the_question_of_a_plain_chat(server, path):
    pasted = {"role": "user", "content": [image(path)]}
    assert "no image" in (await server.post(path, 400, **{KEYS[path]: [pasted]}))["error"]["message"]
    await server.post(path, **{KEYS[path]: [pasted, GO]})
    assert NOTE in server.prompt
    await server.post(path, **{KEYS[path]: [pasted]}, tools=[tool("look")])
    assert NOTE in server.prompt


@pytest.mark.parametrize("path", KEYS)
async def test_screenshots_do_not_count_towards_the_limit_on_a_body(server, path):
    await server.post(path, **{KEYS[path]: [GO, *round_trip(path, [image(path, 2**21)] * 3)]})
    assert server.prompt.count(NOTE) == 3
    await server.post(path, 413, **{KEYS[path]: [GO, *round_trip(path, [image(path, 2**25)])]})


def test_text_that_only_looks_like_an_image_is_kept():
    blob = "A" * 2000
    body = {"text": json.dumps({"data": blob}), "url": "short", "file_data": blob, "data": f'{blob}" and more'}
    assert json.loads(without_media(json.dumps(body).encode(), 2**20)) == body | {"file_data": "..."}


@pytest.mark.parametrize("path", KEYS)
async def test_the_tools_of_many_mcp_servers_are_offered(server, path):
    tools = [tool(f"t{index}") if path == MESSAGES else {"name": f"t{index}"} for index in range(200)]
    await server.post(path, **{KEYS[path]: [GO]}, tools=tools)
    assert len(server.offered) == 200


async def test_half_a_character_in_an_earlier_call_is_replaced(server):
    call = {"type": "function_call", "call_id": "1", "name": "say", "arguments": r'{"a": "\ud83d"}'}
    await server.post(RESPONSES, input=[GO, call, GO])
    assert '{"a": "\ufffd"}' in server.prompt


async def test_responses_items_of_other_tools_and_servers_are_passed_on_or_named(server):
    items = [
        {"type": "web_search_call", "id": "ws", "status": "completed"},
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        {"type": "shell_call", "call_id": "1", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.txt"}]},
        {"type": "computer_call_output", "call_id": "2", "output": {"type": "computer_screenshot", "image_url": "x"}},
        {"type": "colleague_message", "content": [{"type": "input_text", "text": "I am done."}]},
    ]
    await server.post(RESPONSES, input=[GO, *items])
    assert all(text in server.prompt for text in ('["ls"]', "a.txt", "Left out: computer_screenshot", "I am done."))
    assert server.headers["x-ignored-fields"] == "input.web_search_call"
    await server.post(RESPONSES, 400, input=[{"type": "function_call", "name": "f"}])


async def test_anthropics_server_tools_and_their_blocks_are_left_out_and_named(server):
    blocks = [{"type": "server_tool_use", "id": "1", "name": "web_search"}, {"type": "text", "text": "It rains."}]
    turns, tools = [GO, {"role": "assistant", "content": blocks}, GO], [tool("look"), {"type": "web_search_20250305"}]
    await server.post(MESSAGES, messages=turns, tools=tools)
    assert (server.offered, "assistant: It rains.\n" in server.prompt) == (["look"], True)
    assert server.headers["x-ignored-fields"] == "messages.server_tool_use, tools.web_search_20250305"
    await server.post(MESSAGES, 400, messages=turns, tools=tools, tool_choice={"type": "tool", "name": "web_search"})


async def test_a_deferred_tool_is_offered_once_it_is_loaded(server):
    tools = [tool("first", defer_loading=True), tool("second", defer_loading=True), tool("look")]

    async def offered(*turns, more=()):
        await server.post(MESSAGES, messages=[GO, *turns], tools=[*tools, *more])
        return server.offered

    def change(kind, **fields):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": fields}]}

    found = round_trip(MESSAGES, [{"type": "tool_reference", "tool_name": "second"}])
    assert await offered() == ["look"]
    assert await offered(*found) == ["look", "second"]
    assert await offered(*found, change("addition", type="tool_reference", name="first")) == ["look", "second", "first"]
    assert await offered(change("addition", type="tool_definition", definition=tool("new"))) == ["look", "new"]
    assert await offered(*found, change("removal", type="tool_reference", name="look")) == ["second"]
    assert await offered(more=[{"type": "tool_search_tool_regex"}]) == ["first", "second", "look"]


@pytest.mark.parametrize("as_blocks", [False, True])
async def test_a_billing_line_does_not_spoil_the_prefix_cache(server, as_blocks):
    async def usage(stamp, **more):
        lines = [f"x-anthropic-billing-header: cch={stamp};", "Be brief."]
        system = [{"type": "text", "text": line} for line in lines] if as_blocks else "\n".join(lines)
        reply = await server.post(MESSAGES, system=system, messages=[GO], **more)
        return anthropic.types.Message.model_validate(reply[0]["message"] if more else reply).usage

    first, second, streamed = await usage(1), await usage(2), await usage(3, stream=True)
    assert server.prompt == "system: Be brief.\nuser: Go.\nassistant:"
    length = len(server.prompt)
    counts = [(each.input_tokens, each.cache_read_input_tokens) for each in (first, second, streamed)]
    assert counts == [(length, 0), (1, length - 1), (1, length - 1)]
    assert server.headers["request-id"] == server.headers["x-request-id"]


async def test_anthropics_stop_reason_tells_a_full_context_from_max_tokens():
    async with spied(max_context=23) as server:
        replies = [await server.post(MESSAGES, messages=[GO], max_tokens=most) for most in (3, 1000)]
    assert [each["stop_reason"] for each in replies] == ["max_tokens", "model_context_window_exceeded"]


async def test_anthropics_thinking_budget_is_passed_on(server):
    await server.post(MESSAGES, messages=[GO], thinking={"type": "enabled", "budget_tokens": 1024})
    assert server.params.thinking_budget == 1024
