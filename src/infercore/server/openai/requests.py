"""The bodies of OpenAI's requests. A field that would change the output is honoured or refused."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, FailFast, Field, ValidationError

from infercore.contract import RequestError, SamplingParams
from infercore.contract.params import MAX_LOGPROBS

MAX_MESSAGES = 4096

_Body = TypeVar("_Body", bound="GenerationRequest")
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

# Fields for accounting and routing, which no answer depends on.
_WITHOUT_EFFECT = frozenset(
    {"metadata", "parallel_tool_calls", "prompt_cache_key", "safety_identifier", "service_tier", "store", "user"}
)
# Features that infercore lacks, with the values that ask for nothing. Clients often send those by default.
_NEUTRAL: dict[str, list[object]] = {
    "best_of": [1],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class StreamOptions(_Object):
    include_usage: bool | None = None


class GenerationRequest(_Object):
    """What both routes take. `SamplingParams` checks the ranges."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int = 1
    stop: Any = ()
    ignore_eos: bool = False

    def params(self, **specific: Any) -> SamplingParams:
        shared = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "n", "stop", "ignore_eos")
        return SamplingParams(**{name: getattr(self, name) for name in shared} | specific)


class CompletionRequest(GenerationRequest):
    prompt: Any
    max_tokens: int = 16  # OpenAI's default for this route
    logprobs: _Alternatives | None = None
    echo: bool = False


class ChatMessage(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], FailFast(), Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0


def parse(kind: type[_Body], body: dict[str, Any]) -> _Body:
    """A null is the same as a missing field."""
    fields, given = kind.model_fields, {}
    for name, value in body.items():
        if value is None or name in _WITHOUT_EFFECT or value in _NEUTRAL.get(name, ()):
            continue
        if name not in fields:
            raise RequestError(
                f"infercore does not support {name!r:.80}. Leave it out.", name[:80], "unsupported_parameter"
            )
        given[name] = value
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
        raise RequestError(f"{field}: {first['msg']}.", field) from None
