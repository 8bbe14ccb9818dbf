"""Every shape of conversation, and every template's own calls, on the chat templates that llama.cpp collects."""

import asyncio
import json
import random
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from infercore import RequestError, SamplingParams
from infercore.frontend.chat.conventions import find_conventions
from infercore.frontend.chat.formats import FORMATS, GEMMA4, HARMONY, MISTRAL_NAMED
from infercore.frontend.chat.messages import checked_messages
from infercore.frontend.chat.parser import FormatParser
from infercore.frontend.chat.renderer import write_chat
from infercore.runtime.sequence import common_length
from tests.support.real_templates import (
    AWKWARD_TOOLS,
    PLAIN_SHAPES,
    TOOL_SHAPES,
    TOOLS,
    conversation,
    download,
    tokenizer_for,
)

pytestmark = pytest.mark.slow

CHATS = [
    *((shape, []) for shape in [*PLAIN_SHAPES, "u c1 t a u"]),
    *((shape, TOOLS) for shape in TOOL_SHAPES),
    ("s u", AWKWARD_TOOLS),
]
ARGUMENTS = {
    "path": "007",
    "text": "  if a < b:\n\tprint(\"é 😀 \\n\", {'x': [1]})\n",
    "count": 5,
    "force": False,
    "marks": [1.5, -2],
    "where": {"line": 3, "name": "true"},
}
# Those of speech models, and two that need variables or parts of their own. `transformers` refuses them too.
NOT_FOR_CHAT = {
    *("MiniMaxAI-MiniMax-Music3-tts", "Zyphra-ZONOS3-Mini-tts", "hexgrad-Kokoro-82M-tts", "n4ze3m-tiny-voca-tts"),
    *("google-translategemma-4b-it", "fireworks-ai-llama-3-firefunction-v2"),
}
# These models are asked to use the default format.
UNKNOWN_FORMATS = {
    *("Apertus-8B-Instruct", "ByteDance-Seed-OSS", "Cohere2MoE", "CohereForAI-c4ai-command-r7b-12-2024-tool_use"),
    *("GigaChat3-10B-A1.8B", "GigaChat3.1-10B-A1.8B", "IFM-K2-Horizon", "Kimi-K3", "moonshotai-Kimi-K2"),
    *("LFM2.5-8B-A1B", "LFM2.5-VL", "MiniMax-M2", "MiniMax-M3", "muse-glimmer", "muse-spark", "openbmb-MiniCPM5-1B"),
    *("deepseek-ai-DeepSeek-V3.2", "deepseek-ai-DeepSeek-V4", "deepseek-ai-DeepSeek-V4-Flash-0731", "tencent-Hy3"),
    *("thinkingmachines-Inkling", "thinkingmachines-Inkling-2-Small", "upstage-Solar-Open-100B"),
}
WRITE_NO_CALLS = {
    *NOT_FOR_CHAT,
    *("CohereForAI-c4ai-command-r-plus-tool_use", "HuggingFaceTB-SmolLM3-3B", "Kimi-K2-Instruct", "Kimi-K2-Thinking"),
    *("LFM2-8B-A1B", "LFM2.5-Instruct", "Qwen3-ASR", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"),
    *("google-gemma-2-2b-it", "ibm-granite-granite-3.3-2B-Instruct", "llama-cpp-deepseek-r1", "llama-cpp-rwkv-world"),
    *("meetkai-functionary-medium-v3.2", "microsoft-Phi-3.5-mini-instruct"),
}
# What ends a turn of calls, where it is not what ends an answer
END_TOKENS = ("<SPECIAL_12>", "<|eom_id|>", "<\uff5cend\u2581of\u2581sentence\uff5c>")


@pytest.fixture(scope="module")
def templates():
    found = {}
    for name, source in download().items():
        tokenizer = tokenizer_for(source)
        found[name] = source, tokenizer, asyncio.run(find_conventions(tokenizer, FORMATS))
    assert len(found) == 82
    return found


def prompt_or_error(tokenizer, conventions, messages, tools):
    try:
        return write_chat(tokenizer, conventions, checked_messages(messages), SamplingParams(tools=tools), [])
    except RequestError as error:
        return str(error)


def test_every_conversation_renders_with_no_text_lost(templates):
    failures = {}
    for name, (_, tokenizer, conventions) in templates.items():
        for shape, tools in CHATS:
            messages, texts = conversation(shape)
            prompt = prompt_or_error(tokenizer, conventions, messages, tools)
            texts += [each["function"]["name"] for each in tools]
            if not all(text in prompt for text in texts):
                failures.setdefault(name, []).append(shape)
    assert failures.keys() == NOT_FOR_CHAT, failures


def test_a_conversation_that_a_template_takes_renders_as_transformers_does(templates):
    """Tools are left out where the template's format is unknown, since the model is then asked for another."""
    differences, count = [], 0
    for name, (source, tokenizer, conventions) in templates.items():
        for shape, tools in CHATS[:-1]:
            messages, texts = conversation(shape)
            if (tools or "c" in shape) and not (conventions.is_own_format and conventions.takes_tools):
                continue
            if "r" in shape and conventions.reasoning_field not in (None, "reasoning_content"):
                continue  # there, transformers loses the reasoning
            if conventions.format in (GEMMA4, HARMONY, MISTRAL_NAMED) and ("+" in shape or "a c" in shape):
                continue  # there, words go before their calls
            try:
                (expected,), _ = render_jinja_template(
                    [messages],
                    tools or None,
                    None,
                    source,
                    add_generation_prompt=True,
                    bos_token="<s>",
                    eos_token="</s>",
                )
            except Exception:
                continue
            if conventions.format is HARMONY:  # results are not quoted
                expected = re.sub(r'(?<=<\|message\|>)"(Text_\d+_here)"', r"\1", expected)
            if all(text in expected for text in texts):
                count += 1
                if prompt_or_error(tokenizer, conventions, messages, tools) != expected:
                    differences.append((name, shape))
    assert (differences, count > 1500) == ([], True), count


def own_reply(tokenizer, conventions, calls):
    """Return the prompt's end and the reply, as the template writes them, without what ends the turn."""
    question = {"role": "user", "content": "Go."}

    def turn(**fields):
        messages = [question, {"role": "assistant", "content": "", "reasoning_content": "", **fields}]
        return tokenizer.render_chat(messages, {"tools": TOOLS, "add_generation_prompt": False})

    listed = [{"id": f"call{n:05}", "function": {"name": name, "arguments": given}} for n, (name, given) in calls]
    whole, prompt = (
        turn(tool_calls=[{"type": "function", **each} for each in listed]),
        tokenizer.render_chat([question], {"tools": TOOLS}),
    )
    start = common_length(whole, prompt)
    if "<" in (begun := prompt[:start].rpartition(">")[2]):  # the two part inside a tag
        start -= len(begun) - begun.rindex("<")
    reply = whole[start:].removesuffix(turn(content="?end?").partition("?end?")[2])
    for end in (*conventions.format.ends, *END_TOKENS):
        reply = reply.partition(end)[0]
    return prompt[:start], reply


def test_a_call_that_a_template_writes_parses_back_however_it_is_cut(templates):
    unread, unwritten, generator = set(), set(), random.Random(0)
    for name, (_, tokenizer, conventions) in templates.items():
        is_single = conventions.format.one_call_per_message or name == "openai-gpt-oss-120b"
        calls = [("edit", ARGUMENTS), ("clock", {})][: 1 if is_single else 2]
        try:
            prompt, reply = own_reply(tokenizer, conventions, enumerate(calls))
        except RequestError:
            reply = ""
        if "007" not in reply:
            unwritten.add(name)
            continue
        cuts = [range(len(reply)), *([cut] for cut in range(len(reply)))]
        cuts += [sorted(generator.sample(range(len(reply)), 12)) for _ in range(10)]
        for places in cuts:
            parser = FormatParser(
                conventions.format,
                conventions.reasoning,
                {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS},
                parallel=True,
                is_thinking=prompt.rstrip().endswith(conventions.reasoning.opener),
            )
            parts = [parser.push(reply[start:end]) for start, end in zip([0, *places], [*places, None], strict=True)]
            parts.append(parser.push("", is_last=True))
            found = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
            if found != calls or "".join(part.content for part in parts).strip():
                unread.add(name)
                break
    assert (unread, unwritten) == (UNKNOWN_FORMATS, WRITE_NO_CALLS)
