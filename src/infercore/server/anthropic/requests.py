"""The body of `POST /v1/messages`, as a chat."""

from typing import Annotated, Any, Literal

from pydantic import Field, SkipValidation

from infercore.contract import RequestError, SamplingParams, checks
from infercore.frontend.chat.messages import MAX_MESSAGES, text_of
from infercore.server.bodies import Body, Count, Object, Text


class Turn(Object):
    role: Literal["user", "assistant", "system"]
    content: SkipValidation[str | list[dict[str, Any]]]


class Tool(Object):
    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: str


class OutputFormat(Object):
    type: Literal["json_schema"]
    layout: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(Body):
    lacking = ("prompt_logprobs", "logprobs", "n")
    without_effect = ("metadata", "service_tier", "cache_control", "context_management", "inference_geo", "speed")

    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Text = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    def translate(self) -> tuple[list[dict[str, Any]], SamplingParams]:
        messages = [{"role": "system", "content": system}] if (system := text_of(self.system, "system")) else []
        for index, turn in enumerate(self.messages):
            messages += _messages(turn, f"messages[{index}].content")
        choice, layout = self.tool_choice, self.output_config.format
        variables = {
            "enable_thinking": self.thinking and self.thinking.type != "disabled",
            "reasoning_effort": self.output_config.effort,
        }
        return messages, self.params(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            tools=[
                {
                    "name": tool.name,
                    "description": tool.description,
                    "parameters": tool.input_schema,
                    "strict": tool.strict,
                }
                for tool in self.tools
            ],
            tool_choice={"any": "required", "tool": {"function": {"name": choice.name}}}.get(choice.type, choice.type),
            parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
            response_format=layout and {"type": "json_schema", "json_schema": {"schema": layout.layout}},
            chat_template_kwargs={name: value for name, value in variables.items() if value is not None},
            continue_final_message=self.messages[-1].role == "assistant" or None,
        )


class MessageRequest(CountRequest):
    stream: bool = False


def _messages(turn: Turn, field: str) -> list[dict[str, Any]]:
    """Each tool result is a message of its own, before the rest of its turn."""
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": turn.content}]
    results, texts = [], []
    message: dict[str, Any] = {"role": turn.role}
    for index, block in enumerate(checks.listed(field, turn.content, MAX_MESSAGES)):
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                texts.append(text)
            case {"type": "thinking", "thinking": str(text)}:
                message["reasoning_content"] = text
            case {"type": "redacted_thinking"}:
                pass  # another server's, which only it can read
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                message.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result", "tool_use_id": str(call_id)}:
                text = text_of(block.get("content") or "", f"{field}[{index}].content")
                content = f"Error: {text}" if block.get("is_error") else text
                results.append({"role": "tool", "tool_call_id": call_id, "content": content})
            case _:
                raise RequestError(
                    f"{field}[{index}] must be a whole block of text, thinking, tool_use or tool_result. "
                    "This model takes no image or file.",
                    f"{field}[{index}]",
                )
    return [*results, message | {"content": "\n".join(texts)}] if texts or len(message) > 1 or not results else results
