"""A chat template's capabilities, found by rendering small chats with it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from infercore.contract import Message, RequestError, Tokenizer
from infercore.frontend.chat.formats import END_THINK, SMOLLM2, THINK
from infercore.frontend.pieces import is_special, token_of
from infercore.plugins import ToolFormat

_ID = "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "?tool?", "parameters": _SCHEMA}}
_CALL = {"id": _ID, "type": "function", "function": {"name": "probe", "arguments": {"x": "?call?"}}}
_QUESTION = {"role": "user", "content": "Hello"}
_ROUND_TRIP = (
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _ID, "name": "probe", "content": "?result?"},
)


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """What a chat template supports. What it lacks is written into the messages' text.

    Attributes:
        takes_tools: It describes tools, and asks for calls in a format that infercore reads.
        takes_calls: It writes earlier calls and their results, in that format.
        thinks: The vocabulary has a token that opens reasoning.
        special: The markers of reasoning and calls that are special tokens, which decoding leaves out, with their ids.
    """

    format: ToolFormat
    takes_tools: bool
    takes_calls: bool
    takes_documents: bool
    takes_system: bool
    thinks: bool
    special: Mapping[str, int]


async def find_conventions(tokenizer: Tokenizer, formats: Iterable[ToolFormat]) -> Conventions:
    """The model's tool-call format is the first of `formats` whose sign shows in what its template renders."""

    def rendered(messages: Sequence[Message], **variables: Any) -> str:
        try:
            return tokenizer.render_chat(messages, variables)
        except RequestError:
            return ""

    offer, history = rendered([_QUESTION], tools=[_TOOL]), rendered(_ROUND_TRIP, tools=[_TOOL])
    own = next((each for each in formats if "?tool?" in offer and re.search(each.sign, offer + history)), None)
    special = {}
    for marker in (THINK, END_THINK, *(own or SMOLLM2).markers):
        if (token := await token_of(tokenizer, marker)) is not None and await is_special(tokenizer, token):
            special[marker] = token
    return Conventions(
        format=own or SMOLLM2,
        takes_tools=own is not None,
        takes_calls=own is not None and "?call?" in history and "?result?" in history,
        takes_documents="?text?" in rendered([_QUESTION], documents=[{"doc_id": 1, "title": "A", "text": "?text?"}]),
        takes_system="?system?" in rendered([{"role": "system", "content": "?system?"}, _QUESTION]),
        thinks=await token_of(tokenizer, THINK) is not None,
        special=special,
    )
