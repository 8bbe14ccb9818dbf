"""The chat renderer. Tools and documents go through the template where it has a place for them."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from infercore.contract import RequestError, SamplingParams, Tokenizer
from infercore.frontend.chat import harmony
from infercore.frontend.chat.conventions import Conventions
from infercore.frontend.chat.formats import HARMONY
from infercore.frontend.chat.messages import THOUGHT_MARKS
from infercore.frontend.chat.normalizer import (
    arguments_as_text,
    calls_in_content,
    normalized,
    one_call_each,
    results_as_user,
)
from infercore.frontend.chat.outline import Chat
from infercore.frontend.chat.parser import Reasoning
from infercore.frontend.chat.preambles import with_preambles
from infercore.frontend.chat.response_template import REASONING_FIELDS
from infercore.frontend.chat.tool_choice import offered_tools
from infercore.tokenization.traits import chat_traits

Passage: TypeAlias = Mapping[str, str]
"""A `text`, and perhaps a `title`."""

_TOOL_PROMPT = """You can call these functions:
<tools>{tools}</tools>

If the question needs them, reply in exactly this form, with one object for each call and no other text:
{example}
If it needs none of them, or you have been given their results, answer in plain words."""
_HAS_TOOLS = "You are an assistant that can call tools."
_EXAMPLE = [("function_name", {"argument_name": "value"})]
_BARE_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}  # some templates need both


def escaper(tokenizer: Tokenizer, params: SamplingParams) -> Callable[[str], str]:
    """Return what the caller's texts go through, so that the special tokens which they spell stay text."""
    return str if params.parse_special else chat_traits(tokenizer).escape


def write_passages(passages: Sequence[Passage]) -> str:
    return "".join(f"{passage_heading(number, each)}{each['text']}\n\n" for number, each in enumerate(passages, 1))


def passage_heading(number: int, passage: Passage) -> str:
    return f"Document {number}: {passage.get('title', '')}".rstrip() + "\n"


def write_chat(
    tokenizer: Tokenizer, conventions: Conventions, messages: Chat, params: SamplingParams, passages: Sequence[Passage]
) -> str:
    """`messages` have been checked."""
    escape, variables, begun = escaper(tokenizer, params), _variables(params, conventions), ""
    try:
        chat = [_message(message, conventions, escape) for message in messages]
        tools, passages = _escaped(offered_tools(params), escape), _escaped(passages, escape)
    except RecursionError:
        raise RequestError("The messages or the tools are nested too deeply.", "messages") from None
    if params.continue_final_message:
        if len(chat) < 2 or chat[-1]["role"] != "assistant" or "tool_calls" in chat[-1]:
            raise RequestError("To be continued, the last message must be the assistant's, and only text.", "messages")
        begun = chat.pop()["content"]
    if passages and conventions.takes_documents:
        numbered = enumerate(passages, 1)
        variables["documents"] = [{"doc_id": n, "title": f"Document {n}", **passage} for n, passage in numbered]
    elif passages:
        _put_before_question(chat, write_passages(passages))
    if conventions.format is HARMONY and (section := harmony.response_formats(params.response_format)):
        chat = _with_instructions(chat, escape(section))
    chat = _with_calls(chat, conventions)
    for form, more in _forms(chat, tools, conventions):
        render = partial(_render, tokenizer, conventions, variables | more)
        if (taken := normalized(form, render, conventions.format)) is not None:
            prompt = render(taken)
            break
    else:  # it takes no chat whole, so let it say why
        form, more = next(_forms(chat, tools, conventions))
        prompt = _render(tokenizer, conventions, variables | more, form)
    return prompt + _continuation(prompt, begun, conventions) if begun else prompt


def opens_reasoning(prompt: str, messages: Chat, params: SamplingParams, markers: Reasoning) -> bool:
    """Whether the answer to this chat's `prompt` begins inside reasoning."""
    begun = messages[-1]["content"].lstrip() if params.continue_final_message else ""
    is_begun = begun.startswith(markers.opener) and markers.closer not in begun
    return prompt.rstrip().endswith(markers.opener) or is_begun


def _variables(params: SamplingParams, conventions: Conventions) -> dict[str, Any]:
    variables = dict(params.chat_template_kwargs)
    if "enable_thinking" in variables:
        variables.setdefault(conventions.thinking_switch, variables["enable_thinking"])
    return harmony.with_known_effort(variables) if conventions.format is HARMONY else variables


def _render(tokenizer: Tokenizer, conventions: Conventions, variables: Mapping[str, Any], chat: Chat) -> str:
    if conventions.takes_argument_text:
        chat = arguments_as_text(chat)
    if conventions.format is HARMONY:
        chat = harmony.with_plain_results(chat)
    return with_preambles(chat, partial(tokenizer.render_chat, variables=variables), conventions.format)


def _continuation(prompt: str, begun: str, conventions: Conventions) -> str:
    """If the template opens reasoning, what is continued is that reasoning, or else what follows it."""
    markers = conventions.reasoning
    if not prompt.rstrip().endswith(markers.opener):
        return conventions.format.content_opener + begun
    if begun.lstrip().startswith(markers.opener):
        return begun.lstrip().removeprefix(markers.opener).lstrip()
    return markers.closer + begun if conventions.format.reasoning else f"\n{markers.closer}\n\n{begun}"


def _message(given: dict[str, Any], conventions: Conventions, escape: Callable[[str], str]) -> dict[str, Any]:
    """Clients may keep the assistant's reasoning in its content, with the markers, or under any of three names."""
    message: dict[str, Any] = _escaped(given, escape)
    markers = conventions.reasoning.opener, conventions.reasoning.closer
    if given["role"] == "system":
        for mark, marker in zip(THOUGHT_MARKS, markers, strict=True):
            message["content"] = message["content"].replace(mark, "" if conventions.format.reasoning else marker)
    if given["role"] != "assistant":
        return message
    if conventions.format.reasoning is None:
        for marker in markers:
            message["content"] = message["content"].replace(escape(marker), marker)
    thought = next((message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)), None)
    if thought and conventions.reasoning_field:
        message.setdefault(conventions.reasoning_field, thought)
    elif thought and conventions.takes_thinking_parts and not message["content"].startswith(markers[0]):
        message["content"] = thought.join(markers) + message["content"]
    return message


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, Mapping):
        return {escape(key) if isinstance(key, str) else key: _escaped(item, escape) for key, item in value.items()}
    return [_escaped(item, escape) for item in value] if isinstance(value, list | tuple) else value


def _forms(chat: Chat, tools: list[Any], conventions: Conventions) -> Iterator[tuple[Chat, dict[str, Any]]]:
    """Yield the chat with the template's variables, the best way first. A template may fail on a tool's schema."""
    if tools and conventions.takes_tools and conventions.reads_own_calls:
        functions = (tool["function"] for tool in tools)
        filled = (each | {key: value for key, value in _BARE_FUNCTION.items() if key not in each} for each in functions)
        yield chat, {"tools": [{"type": "function", "function": each} for each in filled]}
    elif tools and conventions.takes_system_tools and conventions.is_own_format:
        system, *rest = chat if chat[0]["role"] == "system" else _with_instructions(chat, _HAS_TOOLS)
        yield [system | {"tools": json.dumps([tool["function"] for tool in tools], ensure_ascii=False)}, *rest], {}
    if tools:
        example = conventions.format.write(_EXAMPLE)
        text = _TOOL_PROMPT.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
        chat = _with_instructions(chat, text)
    yield chat, {}
    yield chat, {"tools": []}  # some templates are only for chats with tools


def _with_instructions(chat: Chat, text: str) -> Chat:
    if chat[0]["role"] == "system":
        return [chat[0] | {"content": f"{chat[0]['content']}\n\n{text}"}, *chat[1:]]
    return [{"role": "system", "content": text}, *chat]


def _put_before_question(chat: Chat, text: str) -> None:
    if users := [message for message in chat if message["role"] == "user"]:
        users[-1]["content"] = text + users[-1]["content"]
    else:
        chat.append({"role": "user", "content": text.rstrip()})


def _with_calls(chat: Chat, conventions: Conventions) -> Chat:
    """Put earlier calls in the form that the model is asked to use, or that its format's templates insist on."""
    layout = conventions.format
    if not conventions.reads_own_calls:
        return results_as_user(calls_in_content(chat, layout))
    if not conventions.writes_calls:
        return calls_in_content(chat, layout, gap="")
    if layout.one_call_per_message:
        chat = one_call_each(chat)
    if layout.id_length is not None:
        _fit_ids(chat, layout.id_length)
    return chat


def _fit_ids(chat: Chat, length: int) -> None:
    def fitted(given: object) -> str:
        is_fit = isinstance(given, str) and re.fullmatch(f"[A-Za-z0-9]{{{length}}}", given)
        return str(given) if is_fit else hashlib.sha256(ascii(given).encode()).hexdigest()[:length]

    for message in chat:
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"id": fitted(call.get("id"))} for call in message["tool_calls"]]
        if message["role"] == "tool":
            message["tool_call_id"] = fitted(message.get("tool_call_id"))
