"""What gpt-oss's Harmony format has beyond a `ToolFormat`, as OpenAI's `openai-harmony` defines it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from infercore.frontend.chat.cursor import Found, Reader
from infercore.frontend.chat.formats import HARMONY_RECIPIENT
from infercore.frontend.chat.outline import Chat
from infercore.frontend.chat.parser import FormatParser
from infercore.frontend.chat.schemas import Schema, argument_types, named_arguments
from infercore.frontend.chat.values import dumped, escaped
from infercore.tokenization.template import Verbatim

_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def with_known_effort(variables: dict[str, Any]) -> dict[str, Any]:
    """The model knows low, medium and high, and always reasons. Its template writes whatever it is given."""
    effort = variables.get("reasoning_effort", "none" if variables.get("enable_thinking") is False else None)
    return variables | {"reasoning_effort": _EFFORTS.get(effort, effort)} if isinstance(effort, str) else variables


def with_plain_results(chat: Chat) -> Chat:
    """The template would put each in quotes and escape it, so that the model could not copy a line of a file."""
    return [each | {"content": Verbatim(each["content"])} if each["role"] == "tool" else each for each in chat]


def response_formats(response_format: object) -> str:
    """Return the section of the instructions that shows the model the schema of its answer, if there is one."""
    given = (isinstance(response_format, Mapping) and response_format.get("json_schema")) or {}
    if not (schema := given.get("schema")):
        return ""
    note = f"// {given['description']}\n" if given.get("description") else ""
    text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    return f"# Response Formats\n\n## {given.get('name') or 'response'}\n\n{note}{text}"


class HarmonyParser(FormatParser):
    """Also reads messages to recipients outside `functions`, such as the `python` and `browser.open` of its training.

    One to the name of an offered function is a call. Any other is not meant for the user, and so is reasoning.
    """

    def _call_patterns(self) -> list[str]:
        return [*super()._call_patterns(), HARMONY_RECIPIENT]

    def _calls_or_content(self, first: Found) -> Reader[None]:
        if first.re.pattern != HARMONY_RECIPIENT:
            yield from super()._calls_or_content(first)
            return
        cursor, name = self._cursor, first["name"]
        if name in self._tools and (yield from cursor.match(r'(?=\s*+\{\s*+["}])')):
            yield from super()._calls_or_content(first)
        elif name in self._tools and (key := _only_string(self._tools[name])):
            yield from self._call_with_text(name, key)
        else:
            self._reasoning.trim()
            yield from cursor.until([self._filler], self._reasoning.add)
            self._reasoning.trim()
            self._content.trim()

    def _call_with_text(self, name: str, key: str) -> Reader[None]:
        """Code comes with no JSON around it. Only the message's end shows that it is whole."""
        self._calls.begin(name)
        self._calls.write(f'{dumped(key)}: "')
        parts: list[str] = []

        def add(text: str) -> None:
            parts.append(text)
            self._calls.write(escaped(text))

        if (yield from self._cursor.until([re.escape("<|end|>")], add)) or not self.is_cut_off:
            self._calls.write('"')
            self._calls.end()
        else:
            self._content.add("".join(parts))


def _only_string(parameters: Schema) -> str | None:
    """Return the one argument that a call needs, if that is a string."""
    match parameters.get("required") or [*named_arguments(parameters)]:
        case [str(key)] if "string" in argument_types(parameters, key):
            return key
    return None
