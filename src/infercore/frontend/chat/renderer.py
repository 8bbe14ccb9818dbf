"""The chat renderer. Tools and documents go through the template where it has a place for them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from infercore.contract import RequestError, SamplingParams, Tokenizer
from infercore.frontend.chat.conventions import Conventions
from infercore.frontend.chat.formats import END_THINK, THINK
from infercore.plugins import ToolFormat

Passage: TypeAlias = Mapping[str, str]
"""A `text`, and perhaps a `title`."""

_Chat: TypeAlias = list[dict[str, Any]]

_TOOL_PROMPT = """You can call these functions:
<tools>{tools}</tools>

If the question needs them, reply in exactly this form, with one object for each call and no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>
If it needs none of them, or you have been given their results, answer in plain words."""
_RESULT = "Here is what came back: {}"
# Without this, a small model copies its last turn and calls the function again.
_AFTER_RESULTS = "If that is enough, write a short reply in plain English (or in the language of my question)."
_BARE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}  # some templates need both


def offered_tools(params: SamplingParams) -> list[Mapping[str, Any]]:
    return [] if params.tool_choice == "none" else list(params.tools)


def write_passages(passages: Sequence[Passage]) -> str:
    return "".join(f"{passage_heading(number, each)}{each['text']}\n\n" for number, each in enumerate(passages, 1))


def passage_heading(number: int, passage: Passage) -> str:
    return f"Document {number}: {passage.get('title', '')}".rstrip() + "\n"


def write_chat(
    tokenizer: Tokenizer, conventions: Conventions, messages: _Chat, params: SamplingParams, passages: Sequence[Passage]
) -> str:
    """`messages` have been checked."""
    variables, chat, begun = dict(params.chat_template_kwargs), [dict(message) for message in messages], ""
    if params.continue_final_message:
        if len(chat) < 2 or chat[-1]["role"] != "assistant" or "tool_calls" in chat[-1]:
            raise RequestError("To be continued, the last message must be the assistant's, and only text.", "messages")
        begun = chat.pop()["content"]
    if passages and conventions.takes_documents:
        numbered = enumerate(passages, 1)
        variables["documents"] = [{"doc_id": n, "title": f"Document {n}", **passage} for n, passage in numbered]
    elif passages:
        _prepend(chat, write_passages(passages), last=True)
    chat = (_calls_for_template if conventions.takes_calls else _calls_as_text)(chat, conventions.format)
    if (tools := offered_tools(params)) and conventions.takes_tools:
        functions = (tool["function"] for tool in tools)
        filled = (each | {key: value for key, value in _BARE_FUNCTION.items() if key not in each} for each in functions)
        variables["tools"] = [{"type": "function", "function": each} for each in filled]
    elif tools:
        _instruct(chat, _TOOL_PROMPT.format(tools=json.dumps(tools, ensure_ascii=False)), conventions)
    prompt = tokenizer.render_chat(chat, variables)
    if begun and prompt.rstrip().endswith(THINK):  # what is continued is that reasoning, or else what follows it
        is_thought = begun.lstrip().startswith(THINK)
        begun = begun.lstrip().removeprefix(THINK).lstrip() if is_thought else f"\n{END_THINK}\n\n{begun}"
    return prompt + begun


def opens_reasoning(prompt: str, messages: _Chat, params: SamplingParams) -> bool:
    """Whether the answer to this chat's `prompt` begins inside reasoning."""
    begun = messages[-1]["content"].lstrip() if params.continue_final_message else ""
    return prompt.rstrip().endswith(THINK) or (begun.startswith(THINK) and END_THINK not in begun)


def _instruct(chat: _Chat, text: str, conventions: Conventions) -> None:
    if chat[0]["role"] == "system":
        chat[0]["content"] += f"\n\n{text}"
    elif conventions.takes_system:
        chat.insert(0, {"role": "system", "content": text})
    else:
        _prepend(chat, f"{text}\n\n", last=False)


def _prepend(chat: _Chat, text: str, *, last: bool) -> None:
    """Put `text` before the first or the last thing that the user said."""
    if users := [message for message in chat if message["role"] == "user"]:
        message = users[-1 if last else 0]
        message["content"] = text + message["content"]
    else:
        chat.append({"role": "user", "content": text.rstrip()})


def _calls_as_text(chat: _Chat, tool_format: ToolFormat) -> _Chat:
    """Results that follow one another become one turn, since some templates insist that the roles alternate."""
    plain: _Chat = []
    follows_results = False
    for is_result, group in groupby(chat, lambda message: message["role"] == "tool"):
        if is_result:
            results = "\n".join(_RESULT.format(message["content"]) for message in group)
            plain.append({"role": "user", "content": results})
            follows_results = True
            continue
        for message in group:
            if calls := [call["function"] for call in message.pop("tool_calls", ())]:
                markup = tool_format.write([(call["name"], call["arguments"]) for call in calls])
                message["content"] = f"{message['content']}\n{markup}".lstrip()
            if follows_results and message["role"] == "user":
                plain[-1]["content"] += f"\n\n{message['content']}"
            else:
                plain.append(message)
            follows_results = False
    if follows_results:
        plain[-1]["content"] += f"\n\n{_AFTER_RESULTS}"
    return plain


def _calls_for_template(chat: _Chat, tool_format: ToolFormat) -> _Chat:
    """Put earlier calls in the form that the format's templates insist on."""
    if tool_format.one_call_per_message:
        chat = [part for message in chat for part in _one_call_each(message)]
    if tool_format.id_length is not None:
        _fit_ids(chat, tool_format.id_length)
    return chat


def _one_call_each(message: dict[str, Any]) -> _Chat:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _fit_ids(chat: _Chat, length: int) -> None:
    def fitted(given: object) -> str:
        is_fit = isinstance(given, str) and re.fullmatch(f"[A-Za-z0-9]{{{length}}}", given)
        return str(given) if is_fit else hashlib.sha256(ascii(given).encode()).hexdigest()[:length]

    for message in chat:
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": fitted(call.get("id"))} for call in message["tool_calls"]]
        if message["role"] == "tool":
            message["tool_call_id"] = fitted(message.get("tool_call_id"))
