"""Ollama's chat and generate requests, as prompts and `SamplingParams`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from infercore.contract import Message, RequestError, SamplingParams, structures
from infercore.frontend.chat.messages import MAX_CALLS, MAX_MESSAGES
from infercore.server import spellings
from infercore.server.bodies import Body, Object, Wanted, parse
from infercore.server.ollama.wire import OllamaRequest
from infercore.server.openai.chat import effort_variables
from infercore.server.openai.envelope import Alternatives


class _Options(Body):
    """Those that say how to load a model are the server's to choose."""

    lacking = ("prompt_logprobs", "logprobs", "n")
    without_effect = (
        *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "use_mmap", "use_mlock", "numa"),
        *("low_vram", "f16_kv", "vocab_only", "logits_all", "embedding_only", "penalize_newline"),
    )

    num_predict: int | None = None


class GenerationRequest(OllamaRequest):
    lacking: ClassVar[tuple[str, ...]] = ("prompt_logprobs", "n")
    neutral: ClassVar[Mapping[str, list[object]]] = {"images": [[]], "template": [""], "suffix": [""]}
    without_effect = ("truncate", "shift")

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @property
    def is_empty(self) -> bool:
        """Whether it only asks for the model to be loaded, or unloaded."""
        raise NotImplementedError

    def wanted_model(self) -> Wanted | None:
        seconds = self.keep_alive_s
        return None if self.is_empty and seconds == 0 else Wanted(keep_alive=seconds)

    def sampling(self) -> SamplingParams:
        options = parse(_Options, self.options, self._ignored)
        controls = dict(spellings.as_control(*each) for each in (options.model_extra or {}).items())
        if (options.num_predict or 0) > 0:
            controls["max_tokens"] = options.num_predict
        if self.format == "json":
            controls["response_format"] = {"type": "json_object"}
        elif self.format:
            controls |= [spellings.as_control("json_schema", structures.closed("format", self.format))]
        if isinstance(self.think, bool):
            controls["chat_template_kwargs"] = {"enable_thinking": self.think}
        elif self.think:
            controls["chat_template_kwargs"] = effort_variables(self.think)
        return self.params(**controls, logprobs=self.top_logprobs if self.logprobs else None)


class _Function(Object):
    name: str
    arguments: dict[str, Any] = {}  # noqa: RUF012


class _Call(Object):
    id: str = ""
    function: _Function


class _Message(Object):
    role: str
    content: str = ""
    thinking: str = ""
    images: list[SkipValidation[str]] = []  # noqa: RUF012
    tool_calls: Annotated[list[_Call], Field(max_length=MAX_CALLS, fail_fast=True)] = []  # noqa: RUF012
    tool_name: str = ""
    tool_call_id: str = ""


class OllamaChatRequest(GenerationRequest):
    messages: Annotated[list[_Message], Field(max_length=MAX_MESSAGES, fail_fast=True)] = []  # noqa: RUF012

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def translate(self) -> tuple[list[Message], SamplingParams]:
        """Calls need have no ids. A result is then that of the earliest open call with its name."""
        messages: list[Message] = []
        unanswered: dict[str, str] = {}
        for index, given in enumerate(self.messages):
            parts = [{"type": "text", "text": given.content}, *({"type": "image"} for _ in given.images)]
            message: dict[str, Any] = {"role": given.role.lower(), "content": parts if given.images else given.content}
            if given.thinking:
                message["reasoning_content"] = given.thinking
            if calls := {call.id or f"call_{index}_{i}": call.function for i, call in enumerate(given.tool_calls)}:
                unanswered = {key: function.name for key, function in calls.items()}
                message["tool_calls"] = [{"id": key, "function": dict(function)} for key, function in calls.items()]
            if message["role"] == "tool":
                fitting = (key for key, name in unanswered.items() if given.tool_name in ("", name))
                message["tool_call_id"] = key = given.tool_call_id or next(fitting, f"call_{index}")
                message["name"] = unanswered.pop(key, given.tool_name or None)
            messages.append(message)
        return messages, self.sampling()


class GenerateRequest(GenerationRequest):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    context: Annotated[list[int], Field(fail_fast=True)] = []  # noqa: RUF012

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or "suffix" in (self.model_extra or {}))

    def messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] * bool(self.system)
        return [*system, {"role": "user", "content": self.prompt}]

    def translate(self) -> SamplingParams:
        if self.raw and (self.system or self.context):
            raise RequestError("raw continues the prompt as it is, so it takes no system or context.", "raw")
        return self.sampling()
