"""Chat templates. They come with a download, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from infercore.contract import Message, RequestError
from infercore.tokenization.early_exits import add_early_exits

_ADVICE = "Give it a plain prompt (/v1/completions, LLM.generate or run --raw), or a template with --chat-template."


class Verbatim(str):
    """Text that a template's `tojson` leaves as it is."""


class ChatTemplate:
    """Renders messages as the model saw them in training. `special_tokens` gives `bos_token` and the like."""

    def __init__(self, source: str | None, special_tokens: Mapping[str, str] | None = None) -> None:
        self._source = source
        self._special_tokens = special_tokens or {}

    @property
    def fault(self) -> str | None:
        """What is wrong with its syntax, and where."""
        return self._compiled if isinstance(self._compiled, str) else None

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        if not isinstance(template := self._compiled, Template):
            problem = f"This model's chat template has {template}" if template else "This model has no chat template"
            raise RequestError(f"{problem}. {_ADVICE}", "messages")
        usual = {"tools": None, "documents": None, "add_generation_prompt": True, **self._special_tokens}
        try:
            return template.render({**usual, **(variables or {}), "messages": messages})
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from None

    def between_turns(self) -> str:
        """Return what it writes from the end of an answer to the next question's text, or nothing if it fails."""
        turns = ("user", "Hello"), ("assistant", "?answer?"), ("user", "?question?")
        try:
            chat = self.render([{"role": role, "content": content} for role, content in turns])
        except RequestError:
            return ""
        between, is_asked, _ = chat.partition("?answer?")[2].partition("?question?")
        return between if is_asked else ""

    def after_last_answer(self) -> str:
        """Return what it writes after an answer that ends a chat, as in training, or nothing if it fails."""
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "?answer?"}]
        try:
            return self.render(chat, {"add_generation_prompt": False}).partition("?answer?")[2]
        except RequestError:
            return ""

    @cached_property
    def _compiled(self) -> Template | str | None:
        """The template, or else its fault."""
        if self._source is None:
            return None
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda layout: datetime.now().strftime(layout))
        try:
            add_early_exits(tree := environment.parse(self._source))
            return environment.from_string(tree)
        except TemplateSyntaxError as error:
            return f"an error on line {error.lineno}: {str(error.message).rstrip('.')}"
        except (RecursionError, SyntaxError) as error:  # from the Python that Jinja makes of it
            return f"an error: {error.args[0]}"


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML and sorts keys, which no model was trained on.
    return value if isinstance(value, Verbatim) else json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
