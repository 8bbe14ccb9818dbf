"""A chat template's capabilities, found by rendering small chats with it."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from infercore.contract import Message, RequestError, SamplingParams, Tokenizer
from infercore.frontend.chat.formats import SMOLLM2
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
    offer, history = rendered([_QUESTION], tools=[_TOOL]), rendered([_QUESTION, _CALLING, _RESULT], tools=[_TOOL])
    own = next((each for each in formats if re.search(each.sign, offer + history)), None)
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
        response_template=None if template and _agrees(template, own, markers) else template,
    )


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
