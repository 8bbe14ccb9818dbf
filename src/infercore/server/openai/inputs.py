"""The body of `POST /v1/responses`, as a chat."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import SkipValidation

from infercore.contract import RequestError, SamplingParams, checks
from infercore.frontend.chat.messages import MAX_MESSAGES, text_of
from infercore.server.bodies import Body, Count, Object
from infercore.server.openai.chat import effort_variables
from infercore.server.openai.envelope import WITHOUT_EFFECT


class Reasoning(Object):
    effort: str | None = None


class TextOptions(Object):
    format: dict[str, Any] | None = None


class ResponseRequest(Body):
    lacking = ("prompt_logprobs", "logprobs", "n")
    without_effect = (*WITHOUT_EFFECT, "stream_options", "client_metadata")
    neutral: ClassVar[Mapping[str, list[object]]] = {
        "background": [False],
        "include": [[], ["reasoning.encrypted_content"]],
        "top_logprobs": [0],
        "truncation": ["disabled", "auto"],  # a prompt that is too long is refused either way
    }

    input: SkipValidation[str | list[dict[str, Any]]]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    tool_choice: SkipValidation[str | dict[str, Any]] = "auto"
    stream: bool = False
    previous_response_id: str | None = None
    conversation: Any = None

    def translate(self) -> tuple[list[dict[str, Any]], SamplingParams]:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name) is not None:
                raise RequestError(f"infercore stores no responses. In place of {name}, send the whole input.", name)
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        messages += _messages(checks.listed("input", items, MAX_MESSAGES))
        if not messages:
            raise RequestError("input is empty.", "input")
        choice, layout = self.tool_choice, self.text.format
        if layout is not None and layout.get("type") == "json_schema":
            layout = {"type": "json_schema", "json_schema": {"schema": layout.get("schema")}}
        return messages, self.params(
            max_tokens=self.max_output_tokens,
            response_format=layout,
            tool_choice={"function": choice} if isinstance(choice, dict) else choice,
            chat_template_kwargs=effort_variables(self.reasoning.effort),
        )


def _messages(items: Any) -> list[dict[str, Any]]:
    """The assistant's reasoning, words and calls are items of their own here, and one message in a chat."""
    messages: list[dict[str, Any]] = []

    def turn() -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        field = f"input[{index}]"
        match {"type": "message", **item} if isinstance(item, dict) else None:
            case {"type": "message", "role": "assistant", "content": content}:
                turn()["content"] = "\n".join(filter(None, (turn()["content"], text_of(content, f"{field}.content"))))
            case {"type": "message", "role": "system" | "developer" | "user" as role, "content": content}:
                messages.append({"role": role, "content": text_of(content, f"{field}.content")})
            case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                turn().setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "content": text_of(output, f"{field}.output")}
                )
            case {"type": "reasoning", "content": [{"text": str(text)}, *_]}:
                turn()["reasoning_content"] = text
            case {"type": "reasoning"}:
                pass  # another server's, which only it can read
            case _:
                raise RequestError(
                    f"{field} must be a message, function_call, function_call_output or reasoning.", field
                )
    return messages
