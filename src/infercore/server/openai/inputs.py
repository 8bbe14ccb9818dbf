"""The body of `POST /v1/responses`, as a chat."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field, SkipValidation

from infercore.contract import RequestError, SamplingParams, checks
from infercore.frontend.chat.messages import MAX_MESSAGES
from infercore.server.bodies import Body, Count, Object
from infercore.server.ignored import unsupported
from infercore.server.openai.chat import effort_variables
from infercore.server.openai.envelope import WITHOUT_EFFECT
from infercore.server.openai.history import Recalled, packed
from infercore.server.openai.items import Transcript
from infercore.server.openai.tools import Origin, Toolbox


class Reasoning(Object):
    effort: str | None = None


class TextOptions(Object):
    format: dict[str, Any] | None = None


@dataclass(frozen=True)
class Translation:
    """`origins` are those of a `Toolbox`, and `asked` is the input to store, if it is to be."""

    messages: list[dict[str, Any]]
    params: SamplingParams
    origins: Mapping[str, Origin]
    asked: bytes | None


class ResponseRequest(Body):
    lacking = ("prompt_logprobs", "logprobs", "n")
    without_effect = (
        *(name for name in WITHOUT_EFFECT if name != "store"),
        *("stream_options", "client_metadata", "max_tool_calls"),
    )
    neutral: ClassVar[Mapping[str, list[object]]] = {
        "background": [False],
        "conversation": [],
        "moderation": [],
        "prompt": [],
        "top_logprobs": [0],
        "truncation": ["disabled", "auto"],  # a prompt that is too long is refused either way
    }

    input: SkipValidation[str | list[dict[str, Any]]]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tools: SkipValidation[list[dict[str, Any]]] = Field([])
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    include: list[str] = Field([], fail_fast=True)
    stream: bool = False
    store: bool = True
    previous_response_id: str | None = None

    def input_items(self) -> list[Any]:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return list(checks.listed("input", items, MAX_MESSAGES))

    def translate(self, recalled: Recalled) -> Translation:
        if (scores := "message.output_text.logprobs") in self.include:  # the rest are of hosted tools, or are opaque
            raise unsupported(f"include.{scores}")
        transcript, items = Transcript(self.ignore), recalled.items()
        for number, (field, item) in enumerate(items, 1):
            transcript.add(item, field, is_strict=number == len(items) and not (self.tools or transcript.loaded))
        messages = [{"role": "system", "content": self.instructions}] * bool(self.instructions) + transcript.messages
        if not messages:
            raise RequestError("input is empty.", "input")
        toolbox, layout = Toolbox(self.tools, transcript.loaded, self.ignore), self.text.format
        if layout is not None and layout.get("type") == "json_schema":
            layout = {"type": "json_schema", "json_schema": {key: layout.get(key) for key in ("schema", "strict")}}
        params = self.params(
            max_tokens=self.max_output_tokens,
            response_format=layout,
            tools=toolbox.functions,
            tool_choice=toolbox.choice(self.tool_choice),
            chat_template_kwargs=effort_variables(self.reasoning.effort),
        )
        asked = packed([item for _, item in items]) if self.store else None
        return Translation(messages, params, toolbox.origins, asked)
