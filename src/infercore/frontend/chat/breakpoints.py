"""Where later prompts will branch off a chat's. It is found by rendering them, so it holds for any template."""

from collections.abc import Callable
from itertools import takewhile

from infercore.contract import RequestError
from infercore.frontend.chat.outline import Chat
from infercore.runtime.sequence import common_length

_QUESTION = {"role": "user", "content": "\u2047"}
_ANSWER = {"role": "assistant", "content": "\u203c"}


def shared_beginnings(text: str, messages: Chat, render: Callable[[Chat], str]) -> tuple[str, str]:
    """Return what `text` has in common with another chat of the same system prompt and tools, and with its next turn.

    The second ends at the last user message if the template drops the reasoning of earlier turns.
    """

    def shared(other: Chat, otherwise: str) -> str:
        try:
            return text[: common_length(text, render(other))]
        except RequestError:
            return otherwise

    system = list(takewhile(lambda message: message["role"] == "system", messages))
    answered = messages if messages[-1]["role"] == "assistant" else [*messages, _ANSWER]
    return shared([*system, _QUESTION], ""), shared([*answered, _QUESTION], text)
