"""A tool-call format as data, from which the core makes a streaming parser and a grammar."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from infercore.contract import EngineError

Call: TypeAlias = tuple[str, dict[str, Any]]
"""A function's name, and its arguments."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes tool calls: `opener`, `before`, the calls with `between` them, and then `after`.

    Attributes:
        sign: A regular expression, found in what a chat template renders for a call if the model has this format.
        call: One call, with NAME and then ARGUMENTS in their places. The arguments are a JSON object by default.
        argument: One of arguments that are written in turn, with KEY and then VALUE in their places. A string has no
            quotes there, and the function's schema says which values are strings.
        quote: Encloses a string, with no escapes, in arguments that are like JSON but have bare keys.
        closer: Ends the markup that `opener` begins. Without one, the answer's end does.
        is_bare: Calls are a whole answer, and need no opener.
        markers: The parts that a vocabulary may have as special tokens.
        ends: Tokens that end an answer after its calls.
        head: A regular expression for all that precedes a call's arguments, with a group `name`, if models vary it.
        read: Takes what lies inside the markup. It returns the calls and the rest, or raises a ValueError.
            With None, calls are read by the fields above, and their arguments are streamed.
        reasoning: What opens and closes reasoning, where it is a channel that may open anywhere in an answer.
        content_opener: What a plain answer begins with.
        filler: A regular expression for markup that is left out of an answer.
        one_call_per_message: The template refuses an earlier message with several calls, so one is split.
        id_length: The template insists that an earlier call's id is this many letters or digits.
    """

    name: str
    sign: str
    opener: str
    before: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    argument: str = ""
    quote: str = ""
    between: str = ", "
    after: str = ""
    closer: str = ""
    is_bare: bool = False
    markers: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    head: str = ""
    read: Callable[[str], tuple[list[Call], str]] | None = None
    reasoning: tuple[str, str] | None = None
    content_opener: str = ""
    filler: str = ""
    one_call_per_message: bool = False
    id_length: int | None = None

    def __post_init__(self) -> None:
        head, *tails = self.call.split("ARGUMENTS")
        if not self.opener or "NAME" not in head or len(tails) != 1:
            raise EngineError(f"The tool format {self.name} needs an opener, and a call with NAME and then ARGUMENTS.")
        if self.argument and not (all(part.strip() for part in self.argument_parts) and (tails[0] + self.closer)):
            raise EngineError(f"The tool format {self.name} needs markup around KEY and VALUE, and after a call.")
        if self.head and "(?P<name>" not in self.head:
            raise EngineError(f"The head of the tool format {self.name} needs a group called name.")
        for field in ("sign", "head", "filler"):
            try:
                re.compile(getattr(self, field))
            except re.error as error:
                problem = f"The {field} of the tool format {self.name} is no regular expression: {error}."
                raise EngineError(problem) from None

    @property
    def call_parts(self) -> tuple[str, str, str]:
        """What `call` has before the name, before the arguments, and after them."""
        return _around(self.call, "NAME", "ARGUMENTS")

    @property
    def argument_parts(self) -> tuple[str, str, str]:
        """What `argument` has before the key, before the value, and after it."""
        return _around(self.argument, "KEY", "VALUE")

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Return these calls as the model would write them."""
        first, second, last = self.call_parts
        each = (first + name + second.replace("NAME", name) + self._arguments(value) + last for name, value in calls)
        return ("" if self.is_bare else self.opener) + self.before + self.between.join(each) + self.after

    def _arguments(self, value: Any) -> str:
        if not (self.argument and isinstance(value, dict)):
            return self._value(value)
        first, second, last = self.argument_parts
        texts = {key: item if isinstance(item, str) else self._value(item) for key, item in value.items()}
        return "".join(first + key + second + text + last for key, text in texts.items())

    def _value(self, value: Any) -> str:
        match value if self.quote else None:
            case str():
                return f"{self.quote}{value}{self.quote}"
            case dict():
                return "{" + ",".join(f"{key}:{self._value(item)}" for key, item in value.items()) + "}"
            case list():
                return f"[{','.join(map(self._value, value))}]"
        return json.dumps(value, ensure_ascii=False)


def _around(layout: str, first: str, second: str) -> tuple[str, str, str]:
    before, _, rest = layout.partition(first)
    between, _, after = rest.partition(second)
    return before, between, after
