"""Puts a chat into a form that its template takes, which is found by rendering an outline of it.

Templates refuse some orders of roles, and silently leave out others. Each repair below is for one such shape, and
returns a chat without that shape unchanged. None changes its argument.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any, TypeAlias

from infercore.contract import RequestError
from infercore.frontend.chat.outline import LABEL, Chat, outline_of, with_results
from infercore.plugins import ToolFormat

_Repair: TypeAlias = Callable[[Chat], Chat]

_GREETING, _ACKNOWLEDGEMENT = "Hello.", "Understood."  # for a turn that a template insists on
_RESULT = "Here is what came back: {}"
# Without this, a small model copies its last turn and calls the function again.
_AFTER_RESULTS = "If that is enough, write a short reply in plain English (or in the language of my question)."


def normalized(chat: Chat, render: Callable[[Chat], str], layout: ToolFormat) -> Chat | None:
    """Return the chat with the mildest repairs under which `render` keeps every text, or None if there are none."""
    (outline, labels), tried = outline_of(chat), list[tuple[Chat, bool]]()

    def is_whole(repairs: Sequence[_Repair]) -> bool:
        repaired = _repaired(outline, repairs)
        if (verdict := next((known for other, known in tried if other == repaired), None)) is None:
            try:
                verdict = labels <= set(LABEL.findall(render(repaired)))
            except RequestError:
                verdict = False
            tried.append((repaired, verdict))
        return verdict

    if is_whole([]):
        return chat
    in_content = partial(calls_in_content, layout=layout)
    repairs: list[_Repair] = [
        *(results_as_user, in_content, text_with_calls, _text_into_results, _arguments_as_objects, _named_results),
        *(_text_before_calls, one_call_each, _system_as_user, _later_systems_as_user, _without_empty_turns),
        *(_merged, _alternating, _with_reasoning),
    ]
    if not is_whole(repairs):
        repairs = [in_content, _transcript]
        return _repaired(chat, repairs) if is_whole(repairs) else None
    for repair in list(repairs):  # the harshest come first, and so are the first to be done without
        if is_whole(fewer := [each for each in repairs if each is not repair]):
            repairs = fewer
    return _repaired(chat, repairs)


def _repaired(chat: Chat, repairs: Sequence[_Repair]) -> Chat:
    return reduce(lambda repaired, repair: repair(repaired), repairs, chat)


def calls_in_content(chat: Chat, layout: ToolFormat, gap: str = "\n") -> Chat:
    def written(message: dict[str, Any]) -> dict[str, Any]:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
        return _without_calls(message) | {"content": f"{message['content']}{gap}{layout.write(calls)}".lstrip()}

    return [written(message) if "tool_calls" in message else message for message in chat]


def arguments_as_text(chat: Chat) -> Chat:
    return _with_arguments(
        chat, lambda given: given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    )


def results_as_user(chat: Chat) -> Chat:
    """Results that follow one another become one turn, with any words of the user's that come next."""
    plain: Chat = []
    follows_results = False
    for is_result, group in groupby(chat, lambda message: message["role"] == "tool"):
        messages = list(group)
        if is_result:
            messages = [{"role": "user", "content": "\n".join(_RESULT.format(each["content"]) for each in messages)}]
        elif follows_results and messages[0]["role"] == "user":
            plain[-1] = _joined(plain[-1], messages.pop(0))
        plain += messages
        follows_results = is_result
    if follows_results:
        plain[-1] = _joined(plain[-1], {"content": _AFTER_RESULTS})
    return plain


def one_call_each(chat: Chat) -> Chat:
    """Each call gets a message of its own, followed by its result."""
    split: Chat = []
    for message, results in with_results(chat):
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            split += [message, *results]
            continue
        places = {str(call["id"]): index for index, call in enumerate(calls) if "id" in call}
        turns: list[Chat] = [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | {"tool_calls": calls[:1]}]
        for index, result in enumerate(results):
            turns[places.get(str(result.get("tool_call_id")), min(index, len(calls) - 1))].append(result)
        split += [each for turn in turns for each in turn]
    return split


def text_with_calls(chat: Chat) -> Chat:
    """The assistant's words join the calls that follow them."""
    joined: Chat = []
    for message in chat:
        while (
            "tool_calls" in message and joined and joined[-1]["role"] == "assistant" and "tool_calls" not in joined[-1]
        ):
            message = message | {"content": _joined(joined.pop(), message)["content"]}
        joined.append(message)
    return joined


def _text_into_results(chat: Chat) -> Chat:
    """For a template that has no place for words beside calls, nor for a turn before them."""
    moved: Chat = []
    for message, results in with_results(chat):
        if "tool_calls" in message and message["content"] and results:
            said = f"You had said: {message['content']}\n\n{results[0]['content']}"
            moved += [message | {"content": ""}, results[0] | {"content": said}, *results[1:]]
        else:
            moved += [message, *results]
    return moved


def _text_before_calls(chat: Chat) -> Chat:
    def parts(message: dict[str, Any]) -> Chat:
        is_both = "tool_calls" in message and message["content"]
        return (
            [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
            if is_both
            else [message]
        )

    return [part for message in chat for part in parts(message)]


def _arguments_as_objects(chat: Chat) -> Chat:
    """A call that was cut off has arguments that are only text."""
    return _with_arguments(chat, lambda given: given if isinstance(given, dict) else {"arguments": given})


def _with_arguments(chat: Chat, convert: Callable[[Any], object]) -> Chat:
    def call(given: dict[str, Any]) -> dict[str, Any]:
        return given | {"function": given["function"] | {"arguments": convert(given["function"]["arguments"])}}

    return [each | {"tool_calls": [*map(call, each["tool_calls"])]} if "tool_calls" in each else each for each in chat]


def _named_results(chat: Chat) -> Chat:
    """Calls get ids, and results their call's id and name. A result that follows no call is the user's."""
    named: Chat = []
    for message, results in with_results(chat):
        if "tool_calls" not in message:
            named += results_as_user([message, *results])
            continue
        calls = [{"id": f"call{len(named):03}{index:02}"} | call for index, call in enumerate(message["tool_calls"])]
        by_id = {str(call["id"]): call for call in calls}
        named.append(message | {"tool_calls": calls})
        for index, result in enumerate(results):
            call = by_id.get(str(result.get("tool_call_id")), calls[min(index, len(calls) - 1)])
            named.append(result | {"tool_call_id": call["id"], "name": call["function"]["name"]})
    return named


def _with_reasoning(chat: Chat) -> Chat:
    return [{"reasoning_content": ""} | each if each["role"] == "assistant" else each for each in chat]


def _system_as_user(chat: Chat) -> Chat:
    return [message | {"role": "user"} if message["role"] == "system" else message for message in chat]


def _later_systems_as_user(chat: Chat) -> Chat:
    """They stay in their places, so that the prompt's beginning stays cached. An unknown role is the user too."""
    first = next((index for index, message in enumerate(chat) if message["role"] != "system"), len(chat))
    usual = ("assistant", "tool")
    return chat[:first] + [each if each["role"] in usual else each | {"role": "user"} for each in chat[first:]]


def _without_empty_turns(chat: Chat) -> Chat:
    return [each for each in chat if each["content"].strip() or "tool_calls" in each or each["role"] == "tool"] or chat


def _merged(chat: Chat) -> Chat:
    merged: Chat = []
    for (role, has_calls), group in groupby(chat, lambda message: (message["role"], "tool_calls" in message)):
        messages = list(group)
        merged += messages if has_calls or role == "tool" else [_joined(*messages)]
    return merged


def _alternating(chat: Chat) -> Chat:
    """The user speaks first, and the assistant speaks between a call and the user's next turn."""
    turns: Chat = []
    has_asked = is_calling = False
    for message in chat:
        if message["role"] == "assistant" and not has_asked:
            turns.append({"role": "user", "content": _GREETING})
        elif message["role"] == "user" and is_calling:
            turns.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        has_asked |= message["role"] in ("user", "assistant")
        is_calling = message["role"] == "tool" or "tool_calls" in message
        turns.append(message)
    return turns


def _transcript(chat: Chat) -> Chat:
    return [{"role": "user", "content": "\n\n".join(f"{each['role']}: {each['content']}" for each in chat)}]


def _joined(*messages: dict[str, Any]) -> dict[str, Any]:
    return messages[0] | {"content": "\n\n".join(filter(None, (each["content"] for each in messages)))}


def _without_calls(message: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "tool_calls"}
