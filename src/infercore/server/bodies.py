"""The request body that every dialect builds on. A field that would change the output is honoured or refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SkipValidation, ValidationError, model_validator

from infercore.contract import RequestError, SamplingParams
from infercore.contract.params import CONTROLS, SHAPES
from infercore.frontend import Generation
from infercore.models.pooler import Task
from infercore.server import spellings
from infercore.server.ignored import Ignored, unsupported

_Body = TypeVar("_Body", bound="Body")

Count: TypeAlias = Annotated[int, Field(ge=0)]


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class _TextPart(Object):
    type: Literal["text"]
    text: str


Text: TypeAlias = SkipValidation[str | list[_TextPart]]
"""The type is for the OpenAPI document. `text_of` checks the value, with better messages."""


@dataclass(frozen=True)
class Wanted:
    """What a request asks of the pool. `task` chooses a model if it names none. `keep_alive` is in seconds."""

    task: Task = "generate"
    keep_alive: float | None = None


class Body(Object):
    """Beside its dialect's fields, a body takes the controls of `SamplingParams`, by our names and other servers'.

    Attributes:
        lacking: The controls that it cannot take.
        without_effect: Fields for accounting and routing, which no answer depends on.
        neutral: Features that infercore lacks, with the values that ask for nothing. Any other is refused.
    """

    lacking: ClassVar[Collection[str]] = ("prompt_logprobs",)
    without_effect: ClassVar[Collection[str]] = ()
    neutral: ClassVar[Mapping[str, list[object]]] = {}

    model: str | None = None
    _ignored: Ignored = PrivateAttr()

    @classmethod
    def controls(cls) -> list[str]:
        return [name for name in CONTROLS if name not in cls.lacking and name not in cls.model_fields]

    @classmethod
    def aliases(cls) -> dict[str, str]:
        pairs = spellings.ALIASES.items()
        return {name: control for name, control in pairs if control not in cls.lacking and name not in cls.model_fields}

    def wanted_model(self) -> Wanted | None:
        """The model is loaded before the route is called, and stays until its reply is sent. None loads no model."""
        return Wanted()

    def ignore(self, name: str) -> None:
        """Say that this part of the request is left out, as an unknown field is. A strict server refuses it."""
        self._ignored.add(name)

    def params(self, defaults: Mapping[str, Any] | None = None, **translated: Any) -> SamplingParams:
        """`translated` has what the dialect's own fields ask for, or None where they ask for nothing."""
        given = {name: value for name, value in translated.items() if value is not None}
        for spelt, raw in (self.model_extra or {}).items():
            name, value = spellings.as_control(spelt, raw)
            if name == "chat_template_kwargs" and isinstance(value, dict):
                given[name] = given.get(name, {}) | value
            elif given.setdefault(name, value) != value:
                raise RequestError(f"{name} is given twice, under two names. Give only one.", spelt)
        merged = dict(defaults or {})
        for name in SHAPES if given.keys() & SHAPES else ():  # a request's own takes the place of any default one
            merged.pop(name, None)
        if type(least := given.get("min_tokens")) is int and "max_tokens" in merged:
            merged["max_tokens"] = max(merged["max_tokens"], least)
        return SamplingParams(**merged | given)

    def documents_used(self, generation: Generation) -> dict[str, Any]:
        """The reply's field, if the request had documents: a count, or with several prompts a list of them."""
        used = generation.documents_used
        return (
            {"documents_used": used[0] if len(used) == 1 else used} if "documents" in (self.model_extra or {}) else {}
        )


def parse(kind: type[_Body], body: dict[str, Any], ignored: Ignored | None = None) -> _Body:
    """A null is the same as a missing field. Unknown fields go to `ignored`, and with none they are refused."""
    known, given = {*kind.model_fields, *kind.controls(), *kind.aliases()}, {}
    ignored = ignored or Ignored(is_strict=True)
    for name, value in body.items():
        if value is None or name in kind.without_effect or value in kind.neutral.get(name, ()):
            continue
        if name in known:
            given[name] = value
        elif not spellings.asks_nothing(name, body):
            if name in kind.neutral or spellings.ALIASES.get(name, name) in CONTROLS or spellings.is_unsupported(name):
                raise unsupported(name)
            ignored.add(name)
    try:
        parsed = kind.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"]).lstrip(".")
        raise RequestError(f"{field}: {first['msg']}.", field) from None
    parsed._ignored = ignored
    return parsed
