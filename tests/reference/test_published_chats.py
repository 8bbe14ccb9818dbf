"""Whole conversations through the server and the official clients, on the templates that models are published with."""

import json
from dataclasses import dataclass
from itertools import count

import pytest

from infercore.frontend.chat.formats import HARMONY
from tests.support.playback import PlaybackEngine, playback
from tests.support.published_chats import MODELS

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Of a city.", "parameters": CITY}
OSLO, LIMA = ("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})
QUESTION = {"role": "user", "content": "How is the weather?"}
RESULT = '{"sky": "snow"}'


@dataclass
class Conversation:
    """`ask` returns the reasoning, the words and the calls, and keeps the reply as that API's clients do."""

    llm: object
    history: list

    async def chat(self, is_streamed):
        request = {"model": "", "messages": self.history, "reasoning_effort": "high"}
        request["tools"] = [{"type": "function", "function": WEATHER}]
        if is_streamed:
            message = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
            async for chunk in await self.llm.openai.chat.completions.create(**request, stream=True):
                delta = chunk.choices[0].delta.to_dict()
                for key in ("content", "reasoning_content"):
                    message[key] += delta.get(key, "")
                for piece in delta.get("tool_calls", ()):
                    if "id" in piece:
                        message["tool_calls"].append(piece)
                    else:
                        message["tool_calls"][piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        else:
            message = (await self.llm.openai.chat.completions.create(**request)).choices[0].message.to_dict()
        calls = message.get("tool_calls", [])
        self.history += [message, *({"role": "tool", "tool_call_id": each["id"], "content": RESULT} for each in calls)]
        found = [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls]
        return message.get("reasoning_content", ""), message["content"] or "", found

    async def responses(self, is_streamed):
        request = {"model": "", "input": self.history, "tools": [{"type": "function", **WEATHER}]}
        request["reasoning"] = {"effort": "high"}
        if is_streamed:
            async with self.llm.openai.responses.stream(**request) as stream:
                response = await stream.get_final_response()
        else:
            response = await self.llm.openai.responses.create(**request)
        calls = [each for each in response.output if each.type == "function_call"]
        self.history += [each.to_dict() for each in response.output]
        self.history += [{"type": "function_call_output", "call_id": each.call_id, "output": RESULT} for each in calls]
        thought = "".join(each.content[0].text for each in response.output if each.type == "reasoning")
        return thought, response.output_text, [(each.name, json.loads(each.arguments)) for each in calls]

    async def messages(self, is_streamed):
        tool = {"name": "weather", "description": "Of a city.", "input_schema": CITY}
        request = {"model": "", "max_tokens": 999, "messages": self.history, "tools": [tool]}
        request["thinking"] = {"type": "adaptive"}
        if is_streamed:
            async with self.llm.anthropic.messages.stream(**request) as stream:
                blocks = (await stream.get_final_message()).content
        else:
            blocks = (await self.llm.anthropic.messages.create(**request)).content
        calls = [each for each in blocks if each.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": each.id, "content": RESULT} for each in calls]
        self.history += [
            {"role": "assistant", "content": blocks},
            *[{"role": "user", "content": results}] * bool(calls),
        ]
        texts = ("".join(getattr(each, kind) for each in blocks if each.type == kind) for kind in ("thinking", "text"))
        return (*texts, [(each.name, each.input) for each in calls])


def reply_of(model, thought, words, calls=()):
    start, ends = model.thought.format(thought), model.ends.split()
    if not calls:
        return start + model.format.content_opener + words + ends[0]
    return start + (words and model.words.format(words)) + model.format.write(list(calls)) + ends[-1]


async def play(llm, model, reply, ask):
    """A template may have opened the reasoning, or closed it. A first try shows which."""
    await llm.say(model.ends.split()[0])
    await ask(is_trial=True)
    prompt = await llm.prompt()
    await llm.say(reply := reply.removeprefix(model.opened) if prompt.endswith(model.opened) else reply)
    return await ask(is_trial=False), prompt, reply


async def check_agent_loop(llm, model, api, is_streamed):
    history, numbers, before = [QUESTION], count(), ""

    async def turn(words, calls):
        def ask(is_trial):
            return getattr(Conversation(llm, [*history] if is_trial else history), api)(is_streamed)

        thought = f"Thought {next(numbers)}." if model.thought else ""
        found, prompt, reply = await play(llm, model, reply_of(model, thought, words, calls), ask)
        assert found == (thought, words, calls)
        return prompt, reply

    for words, calls in (
        ("Let me look.", [OSLO]),
        ("", [LIMA] if model.format is HARMONY else [LIMA, OSLO]),
        ("Snow.", []),
    ):
        prompt, reply = await turn(words, calls)
        assert "Of a city." in prompt
        assert prompt.startswith(before)  # so the prefix cache holds it all
        if model.keeps_thought:  # only a call's id or header is written otherwise than the model wrote it
            before = prompt + reply.partition("weather")[0].removesuffix(HARMONY.opener)
        else:
            before = prompt.removesuffix(model.opened)
    assert prompt.count(RESULT) == (2 if model.format is HARMONY else 3)
    assert prompt.index("Let me look.") < prompt.index("Oslo") < prompt.index(RESULT) < prompt.index("Lima")
    assert model.format.opener.removeprefix("<|channel|>commentary") in prompt.partition(RESULT)[2]
    history.append({"role": "user", "content": "And tomorrow?"})
    prompt, _ = await turn("More snow.", [])
    assert prompt.index("Let me look.") < prompt.index("Oslo") < prompt.index("Snow.") < prompt.index("And tomorrow?")


async def check_controls(llm, model):
    async def answer(reply, **fields):
        async def ask(is_trial):
            limit = {"max_tokens": 1} if is_trial else {}
            request = {"model": "", "messages": [QUESTION], "reasoning_effort": "high"} | fields | limit
            return (await llm.openai.chat.completions.create(**request)).choices[0]

        choice, *_ = await play(llm, model, reply, ask)
        message = choice.message
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or ()]
        assert getattr(message, "reasoning_content", "") == ("Hm. END" if model.thought else "")
        return message.content or "", calls, choice.finish_reason

    tools, named = [{"type": "function", "function": WEATHER}], {"type": "function", "function": {"name": "weather"}}
    calling = reply_of(model, "Hm. END", "", [OSLO])
    for choice in ("required", named):
        assert await answer(calling, tools=tools, tool_choice=choice) == ("", [OSLO], "tool_calls")
    both = reply_of(model, "Hm. END", "", [OSLO, LIMA])
    assert await answer(both, tools=tools, parallel_tool_calls=False) == ("", [OSLO], "tool_calls")
    assert await answer(reply_of(model, "Hm. END", "No."), tools=tools, tool_choice="none") == ("No.", [], "stop")
    assert "Of a city." not in await llm.prompt()
    shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
    text = '{"city": "Oslo"}'
    assert await answer(reply_of(model, "Hm. END", text), response_format=shape) == (text, [], "stop")
    assert await answer(reply_of(model, "Hm. END", "Yes. END No."), stop=" END") == ("Yes.", [], "stop")


async def check_spellings(llm, model):
    """Tags with no bar are tokens, as they are for `transformers`."""
    spellings = [
        *model.special.split(),
        *model.ends.split(),
        *(each for each in model.plain.split() if set(each) & {*"|\uff5c"}),
    ]
    ids = {(await llm.tokenizer.encode(each, add_special_tokens=False))[-1] for each in spellings}

    async def control_tokens(text):
        call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": text})}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": "Wait.", "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        tools = [{"type": "function", "function": WEATHER | {"description": text}}]
        await llm.openai.chat.completions.create(model="", messages=messages, tools=tools, max_tokens=1)
        assert text in await llm.prompt()
        return [token for token in llm.tokens if token in ids]

    assert await control_tokens("".join(spellings)) == await control_tokens("Plain.")


@pytest.mark.parametrize(("number", "name"), list(enumerate(MODELS)))
async def test_a_model_reasons_calls_and_answers(tmp_path, number, name):
    """The models take turns at the APIs, streamed and not."""
    async with playback((model := MODELS[name]).write(tmp_path)) as llm:
        await check_agent_loop(llm, model, ("chat", "responses", "messages")[number % 3], is_streamed=number % 2)
        await check_spellings(llm, model)
        if name in ("gpt-oss", "gemma-4-31b", "deepseek-v3.1", "phi-4-mini"):  # each compiles three grammars
            await check_controls(llm, model)


async def prompt_for(llm, messages=(QUESTION,), **fields):
    await llm.say("x")
    await llm.openai.chat.completions.create(model="", messages=messages, max_tokens=1, extra_body=fields)
    return await llm.prompt()


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("gpt-oss", "Reasoning: high", "Reasoning: low"),
        ("gemma-4-31b", "<|think|>", "<|channel>thought\n<channel|>"),
        ("glm-4.7-flash", "<|assistant|><think>", "<|assistant|></think>"),
        ("deepseek-v3.1", "\uff5c><think>", "\uff5c></think>"),
    ],
)
async def test_an_effort_or_a_switch_reaches_the_template(tmp_path, name, on, off):
    async with playback(MODELS[name].write(tmp_path)) as llm:
        assert on in await prompt_for(llm, reasoning_effort="xhigh")
        assert off in await prompt_for(llm, reasoning_effort="none")
        assert off in await prompt_for(llm, thinking={"type": "disabled"})
        assert await prompt_for(llm, thinking="other") == await prompt_for(llm)


async def test_an_engine_that_decodes_for_itself_loses_no_markers(tmp_path, monkeypatch):
    monkeypatch.setattr(PlaybackEngine, "reads_checkpoint", False)
    async with playback((model := MODELS["gpt-oss"]).write(tmp_path)) as llm:
        await llm.say(reply_of(model, "Hm.", "Wait.", [OSLO]))
        assert await Conversation(llm, [QUESTION]).chat(is_streamed=False) == ("Hm.", "Wait.", [OSLO])


async def test_harmony_beyond_calls(tmp_path):
    model = MODELS["gpt-oss"]
    async with playback(model.write(tmp_path)) as llm:
        shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": {"type": "object"}}}
        assert '# Response Formats\n\n## place\n\n{"type":"object"}' in await prompt_for(llm, response_format=shape)
        await llm.say(reply_of(model, "Hm.", "Yes."))
        plain = await llm.openai.post("/completions", body={"prompt": "<|start|>", "max_tokens": 99}, cast_to=object)
        assert plain["choices"][0]["text"].endswith("Yes.")  # it goes on after the reasoning's <|end|>
        opened, closed = model.thought.split("{}")
        await llm.say(f"{opened}ab{closed}{opened}{'?' * len('12assistant3final4')}Yes.<|return|>")
        message = await llm.anthropic.messages.create(
            model="", max_tokens=99, messages=[QUESTION], thinking={"type": "enabled", "budget_tokens": 2}
        )
        assert (message.content[0].thinking, message.content[1].text) == ("ab", "Yes.")
        await llm.say("<|channel|>analysis to=python<|message|>print(1)<|call|>")
        tools = [{"type": "function", "function": {"name": "python", "parameters": CITY}}]
        for most, calls in (99, ['{"city": "print(1)"}']), (25, []):
            done = await llm.openai.chat.completions.create(model="", messages=[QUESTION], tools=tools, max_tokens=most)
            assert [each.function.arguments for each in done.choices[0].message.tool_calls or ()] == calls


async def test_mistrals_thinking_parts_keep_their_tokens(tmp_path):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "So."}]
    messages = [{"role": "system", "content": parts}, QUESTION, {"role": "assistant", "content": parts}, QUESTION]
    async with playback(MODELS["ministral-3"].write(tmp_path)) as llm:
        assert (await prompt_for(llm, messages)).count("[THINK]Hm.[/THINK]So.") == 2
        assert llm.tokens.count(*await llm.tokenizer.encode("[THINK]")) == 2
