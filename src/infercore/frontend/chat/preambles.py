"""Puts the words that a model wrote before its calls back there, where its templates do not.

Gemma 4's write them after the results and end the turn. gpt-oss's take them for reasoning, and Mistral's drop them.
"""

import re
import secrets
from collections.abc import Callable

from infercore.frontend.chat.formats import GEMMA4, HARMONY, MISTRAL_NAMED
from infercore.frontend.chat.normalizer import text_with_calls
from infercore.frontend.chat.outline import Chat
from infercore.plugins import ToolFormat

_MARK = secrets.token_hex(8)
_PLACES = {  # what a template writes before a call's name, and how words go before that
    GEMMA4.name: ("<|tool_call>call:", "{}"),
    HARMONY.name: ("<|start|>assistant to=functions.", "<|start|>assistant<|channel|>commentary<|message|>{}<|end|>"),
    MISTRAL_NAMED.name: (MISTRAL_NAMED.opener, "{}"),
}


def with_preambles(chat: Chat, render: Callable[[Chat], str], layout: ToolFormat) -> str:
    """Render the chat with a mark on each first call's name in place of the words, and then put them in."""
    if layout.name not in _PLACES:
        return render(chat)
    (head, form), preambles, marked = _PLACES[layout.name], list[str](), Chat()
    for message in text_with_calls(chat):
        if "tool_calls" in message and message["content"].strip():
            first, *rest = message["tool_calls"]
            function = first["function"] | {"name": f"{_MARK}{len(preambles)}_{first['function']['name']}"}
            preambles.append(form.format(message["content"]))
            message = message | {"content": "", "tool_calls": [first | {"function": function}, *rest]}
        marked.append(message)
    if not preambles:
        return render(marked)
    prompt, count = re.subn(
        rf"{re.escape(head)}{_MARK}(\d+)_", lambda found: preambles[int(found[1])] + head, render(marked)
    )
    # A result may repeat the name. A template that writes calls in some other way places the words itself.
    return re.sub(rf"{_MARK}\d+_", "", prompt) if count == len(preambles) else render(chat)
