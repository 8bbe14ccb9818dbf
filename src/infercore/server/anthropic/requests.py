"""The body of `POST /v1/messages`, as a chat."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from infercore.contract import RequestError, SamplingParams
from infercore.contract.structures import MAX_TOOLS
from infercore.frontend.chat.messages import MAX_MESSAGES, text_of
from infercore.server.anthropic.turns import Transcript
from infercore.server.bodies import Body, Count, Object, Text

# Claude Code begins with it. It changes between requests, and so would make each miss the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Turn(Object):
    role: Literal["user", "assistant", "system"]
    content: SkipValidation[str | list[dict[str, Any]]]


class Tool(Object):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = False


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: str
    budget_tokens: Count | None = None


class OutputFormat(Object):
    type: Literal["json_schema"]
    layout: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(Body):
    lacking = ("prompt_logprobs", "logprobs", "n")
    without_effect = ("metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed")
    neutral: ClassVar[Mapping[str, list[object]]] = {
        "compaction": [],
        "container": [],
        "mcp_servers": [[]],
        "thread": [],
    }

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Text = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None

    def translate(self) -> tuple[list[dict[str, Any]], SamplingParams]:
        transcript = Transcript(_BILLING_LINE.sub("", text_of(self.system, "system")), self.ignore)
        for index, turn in enumerate(self.messages):
            is_strict = index == len(self.messages) - 1 and not self.tools
            transcript.add(turn.role, turn.content, f"messages[{index}].content", is_strict=is_strict)
        choice, layout = self.tool_choice, self.output_config.format or self.output_format
        variables = {
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_effort": self.output_config.effort,
        }
        return transcript.messages, self.params(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=self._functions(transcript),
            tool_choice={"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            response_format=layout and {"type": "json_schema", "json_schema": {"schema": layout.layout}},
            chat_template_kwargs={name: value for name, value in variables.items() if value is not None},
            continue_final_message=self.messages[-1].role == "assistant" or None,
            thinking_budget=self.thinking and self.thinking.budget_tokens,
        )

    def _functions(self, transcript: Transcript) -> list[dict[str, Any]]:
        """A deferred tool is offered once the conversation has loaded it, or at once if no tool here could."""
        functions: list[dict[str, Any]] = []
        deferred = {}
        can_load = not all(tool.defer_loading for tool in self.tools) and not any(
            (tool.type or "").startswith("tool_search") for tool in self.tools
        )
        for index, tool in enumerate(self.tools):
            if tool.type not in (None, "custom"):  # Anthropic runs it, or only Claude knows its schema
                self.ignore(f"tools.{tool.type}")
            elif tool.input_schema is None:
                raise RequestError(f"tools[{index}] needs an input_schema.", f"tools[{index}].input_schema")
            elif tool.defer_loading and can_load and tool.name != self.tool_choice.name:
                deferred[tool.name] = _function(dict(tool))
            else:
                functions.append(_function(dict(tool)))
        deferred |= {name: _function(definition) for name, definition in transcript.defined.items()}
        kept = [
            each for each in functions if transcript.available.get(each["name"], True) and each["name"] not in deferred
        ]
        return kept + [deferred[name] for name, is_on in transcript.available.items() if is_on and name in deferred]


class MessageRequest(CountRequest):
    stream: bool = False


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    keys = {"name": "name", "description": "description", "parameters": "input_schema", "strict": "strict"}
    return {ours: tool.get(theirs) for ours, theirs in keys.items()}
