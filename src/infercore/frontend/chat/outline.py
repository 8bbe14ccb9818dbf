"""A short stand-in for a chat, which a template treats alike, and in whose rendering each text is easy to find."""

import re
from typing import Any, TypeAlias

Chat: TypeAlias = list[dict[str, Any]]

LABEL = re.compile(r"zq\d+qz")

_KEPT_AT_END = 4


def outline_of(chat: Chat) -> tuple[Chat, set[str]]:
    """Return the chat with a label in place of each text, and the labels. Templates drop reasoning by design."""
    labels: set[str] = set()

    def label() -> str:
        labels.add(text := f"zq{len(labels)}qz")
        return text

    def call(given: dict[str, Any]) -> dict[str, Any]:
        kind, text = type(given["function"]["arguments"]), label()
        arguments = {"x": text} if issubclass(kind, dict) else text if kind is str else [text]
        return given | {"function": given["function"] | {"arguments": arguments}}

    def message(given: dict[str, Any]) -> dict[str, Any]:
        calls = {"tool_calls": [*map(call, given["tool_calls"])]} if "tool_calls" in given else {}
        return given | calls | {"content": label() if given["content"].strip() else given["content"]}

    return [*map(message, _abridged(chat))], labels


def with_results(chat: Chat) -> list[tuple[dict[str, Any], Chat]]:
    """Pair each message with the results that follow it."""
    pairs: list[tuple[dict[str, Any], Chat]] = []
    for message in chat:
        if message["role"] == "tool" and pairs:
            pairs[-1][1].append(message)
        else:
            pairs.append((message, []))
    return pairs


def _abridged(chat: Chat) -> Chat:
    """Leave out each stretch that ends as it began, if all its pairs of neighbours have been seen.

    An agent's chat repeats a few shapes hundreds of times, and some templates take quadratic time.
    """
    turns = with_results(chat)
    kept: list[tuple[object, Chat]] = []
    seen: set[tuple[object, object]] = set()
    settled = 0  # the first so many of `kept` stay
    for index, (message, results) in enumerate(turns):
        shape = _shape(message, results)
        if (pair := (kept[-1][0] if kept else None, shape)) not in seen or index >= len(turns) - _KEPT_AT_END:
            seen.add(pair)
            settled = len(kept) + 1
        kept.append((shape, [message, *results]))
        again = next(place for place in range(settled - 1, len(kept)) if kept[place][0] == shape)
        del kept[again + 1 :]
    return [message for _, messages in kept for message in messages]


def _shape(message: dict[str, Any], results: Chat) -> object:
    calls = message.get("tool_calls", ())
    places = {str(call.get("id")): index for index, call in enumerate(calls)}
    return (
        tuple((each["role"], bool(each["content"].strip()), frozenset(each)) for each in (message, *results)),
        tuple((type(call["function"]["arguments"]), "id" in call) for call in calls),
        tuple(places.get(str(result.get("tool_call_id"))) for result in results),
    )
