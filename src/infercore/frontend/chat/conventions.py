"""A chat template's capabilities, found by rendering small chats with it."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from infercore.contract import Message, RequestError, SamplingParams, Tokenizer
from infercore.frontend.chat.formats import HARMONY, IMPLIED_FORMATS, SMOLLM2
from infercore.frontend.chat.normalizer import arguments_as_text
from infercore.frontend.chat.parser import Reasoning
from infercore.frontend.chat.response_template import FAULTS, REASONING_FIELDS, ResponseTemplate, TemplateParser
from infercore.frontend.chat.tool_choice import needs_grammar, offered_tools
from infercore.frontend.pieces import is_special, token_of
from infercore.plugins import ToolFormat
from infercore.tokenization.traits import chat_traits

logger = logging.getLogger(__name__)

_ID = "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "?tool?", "parameters": _SCHEMA}}
_CALL = {"id": _ID, "type": "function", "function": {"name": "probe", "arguments": {"x": "?call?"}}}
_QUESTION = {"role": "user", "content": "Hello"}
_CALLING: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_ANSWER = {"role": "assistant", "content": "Yes."}
_RESULT = {"role": "tool", "tool_call_id": _ID, "name": "probe", "content": "?result?"}
_ROUND = [_QUESTION, _CALLING, _RESULT]
_USUAL_REASONING = (Reasoning(), Reasoning("[THINK]", "[/THINK]"))
_TAG = r"(<[^<>\s]*(?:think|thought|reason)[^<>\s]*>)"


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a model's chats are written and read. What its template lacks is written into the messages' text.

    Attributes:
        format: The model's own if `is_own_format`, and otherwise the one that it is asked to use.
        reasoning_field: Under which the template takes a message's reasoning, if it does.
        thinks: The markers of `reasoning` are the model's own.
        special: The markers of reasoning and calls that are special tokens, which decoding leaves out, with their ids.
        end_ids: Tokens that end an answer after its calls.
        response_template: The checkpoint's, if it says something other than `format` and `reasoning` do.
        writes_calls: The template writes earlier calls as the model would, in every round.
        takes_argument_text: It needs a call's arguments as JSON text, and not as an object.
        takes_system_tools: It takes tools as JSON text, in the system message's `tools`.
        takes_thinking_parts: It takes a message's reasoning only as a part of its content.
        thinking_switch: Its name for `enable_thinking`.
    """

    format: ToolFormat
    is_own_format: bool
    takes_tools: bool
    takes_documents: bool
    reasoning: Reasoning
    reasoning_field: str | None
    thinks: bool
    special: Mapping[str, int]
    end_ids: frozenset[int]
    response_template: ResponseTemplate | None
    writes_calls: bool = True
    takes_argument_text: bool = False
    takes_system_tools: bool = False
    takes_thinking_parts: bool = False
    thinking_switch: str = "enable_thinking"

    @property
    def reads_own_calls(self) -> bool:
        return self.is_own_format or bool(self.response_template and self.response_template.has("tool_calls"))

    @property
    def inner_ids(self) -> set[int]:
        """Tokens that close reasoning, and so do not end an answer even if they end a turn."""
        return {token for marker, token in self.special.items() if marker in self.reasoning.closer}

    def may_think(self, params: SamplingParams) -> bool:
        """Whether an answer that begins with the opener is reasoning. A pattern may itself begin like that."""
        return not params.continue_final_message and (self.thinks or not (params.regex or params.choices))

    def for_request(self, params: SamplingParams) -> "Conventions":
        """A `response_template` gives no grammar, and may know nothing of calls."""
        template = self.response_template
        if template and (needs_grammar(params) or (offered_tools(params) and not template.has("tool_calls"))):
            return replace(self, response_template=None)
        return self


async def find_conventions(tokenizer: Tokenizer, formats: Iterable[ToolFormat]) -> Conventions:
    """The model's tool-call format is the first of `formats` whose sign shows in what its template renders."""
    rendered = partial(_rendered, tokenizer)
    offer, history = rendered([_QUESTION], tools=[_TOOL]), rendered(_ROUND, tools=[_TOOL])
    one_round = _ROUND if history else arguments_as_text(_ROUND)
    history = history or rendered(one_round, tools=[_TOOL])
    own = next((each for each in formats if re.search(each.sign, offer + history)), None)
    writes_calls = True
    if own is not None and own.opener in history:  # DeepSeek R1's opens only a chat's first calls
        twice = rendered([*one_round, *one_round[1:]], tools=[_TOOL])
        writes_calls = twice.count(own.opener) != history.count(own.opener) or twice.count("?call?") < 2
    elif own is None and "?call?" not in history and "?tool?" not in offer:
        own = await _implied_format(tokenizer, offer)
        writes_calls = own is None
    layout, template = own or SMOLLM2, _response_template(tokenizer)
    field, reasoning = _rendered_reasoning(tokenizer)
    reasoning = Reasoning(*layout.reasoning) if layout.reasoning else (template and template.reasoning) or reasoning
    for usual in _USUAL_REASONING:
        reasoning = reasoning or (usual if await token_of(tokenizer, usual.opener) is not None else None)
    markers = reasoning or Reasoning()
    special = {}
    for marker in (markers.opener, markers.closer, *layout.markers):
        if (token := await token_of(tokenizer, marker)) is not None and await is_special(tokenizer, token):
            special[marker] = token
    ends = [await token_of(tokenizer, marker) for marker in layout.ends]
    return Conventions(
        format=layout,
        is_own_format=own is not None,
        takes_tools="?tool?" in offer,
        takes_documents="?text?" in rendered([_QUESTION], documents=[{"doc_id": 1, "title": "A", "text": "?text?"}]),
        reasoning=markers,
        reasoning_field=field,
        thinks=reasoning is not None,
        special=special,
        end_ids=frozenset(token for token in ends if token is not None),
        # A description knows one form of Harmony's headers, and the model writes several.
        response_template=None if template and (own is HARMONY or _agrees(template, own, markers)) else template,
        writes_calls=writes_calls,
        takes_argument_text=one_round is not _ROUND and "?call?" in history,
        takes_system_tools="?tool?" in rendered([{"role": "system", "content": "A", "tools": "?tool?"}, _QUESTION]),
        takes_thinking_parts=field is None and _takes_thinking_parts(tokenizer, markers),
        thinking_switch=_thinking_switch(tokenizer),
    )


async def _implied_format(tokenizer: Tokenizer, prompt: str) -> ToolFormat | None:
    for sign, layout in IMPLIED_FORMATS:
        if sign in prompt and None not in [await token_of(tokenizer, marker) for marker in layout.markers]:
            return layout
    return None


def _takes_thinking_parts(tokenizer: Tokenizer, markers: Reasoning) -> bool:
    parts = [{"type": "thinking", "thinking": "?thought?"}, {"type": "text", "text": "Yes."}]
    text = _rendered(tokenizer, [_QUESTION, {"role": "assistant", "content": parts}, _QUESTION])
    return f"{markers.opener}?thought?{markers.closer}" in text


def _thinking_switch(tokenizer: Tokenizer) -> str:
    def switches(name: str) -> bool:
        return _rendered(tokenizer, [_QUESTION], **{name: True}) != _rendered(tokenizer, [_QUESTION], **{name: False})

    return next(filter(switches, ("enable_thinking", "thinking")), "enable_thinking")


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(_rendered(tokenizer, [_QUESTION]))


def _rendered(tokenizer: Tokenizer, messages: Sequence[Message], **variables: Any) -> str:
    try:
        return tokenizer.render_chat(messages, variables)
    except RequestError:
        return ""


def _rendered_reasoning(tokenizer: Tokenizer) -> tuple[str | None, Reasoning | None]:
    """Return the field whose reasoning the template writes, and the tags that it puts around that."""
    for field in REASONING_FIELDS:
        thought = {field: "?thought?"}
        for chat in ([_QUESTION, {**_CALLING, **thought}, _RESULT], [_QUESTION, {**_ANSWER, **thought}]):
            if "?thought?" in (text := _rendered(tokenizer, chat, tools=[_TOOL], enable_thinking=True)):
                tags = re.search(rf"{_TAG}\s*\?thought\?\s*{_TAG}", text, re.IGNORECASE)
                return field, tags and Reasoning(*tags.groups())
    return None, None


def _response_template(tokenizer: Tokenizer) -> ResponseTemplate | None:
    if (spec := chat_traits(tokenizer).response_template) is None:
        return None
    try:
        return ResponseTemplate(spec)
    except FAULTS as error:
        logger.warning("The model's response_template is passed over: %.200r.", error)
        return None


def _agrees(template: ResponseTemplate, own: ToolFormat | None, reasoning: Reasoning) -> bool:
    """Whether it reads samples as our parser does, which is then used, since it streams calls and forgives slips."""
    thought = "Hm." * template.has(*REASONING_FIELDS)
    start = f"{reasoning.opener}\n{thought}{reasoning.closer}" if thought else ""
    samples: list[tuple[str, str, list[Any]]] = [((own.content_opener if own else "") + "Yes.", "Yes.", [])]
    if template.has("tool_calls"):
        samples.append((own.write([("probe", {"x": "a"})]) if own else "", "", [("probe", {"x": "a"})]))
    for text, content, calls in samples:
        reading = TemplateParser(template, {"probe": _SCHEMA}, parallel=True).push(start + text, is_last=True)
        found = [(call.name, json.loads(call.arguments)) for call in reading.calls]
        if (reading.reasoning, reading.content, found) != (thought, content, calls):
            return False
    return True
