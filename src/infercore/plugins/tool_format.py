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
        call: One call, with NAME and then the JSON of ARGUMENTS in their places.
        closer: Ends the markup that `opener` begins. Without one, the answer's end does.
        is_bare: Calls are a whole answer, and need no opener.
        markers: The parts that a vocabulary may have as special tokens.
        read: Takes what lies inside the markup. It returns the calls and the rest, or raises a ValueError.
            None reads JSON objects, or lists of them, each with a `name` and its `arguments` or `parameters`.
        one_call_per_message: The template refuses an earlier message with several calls, so one is split.
        id_length: The template insists that an earlier call's id is this many letters or digits.
    """

    name: str
    sign: str
    opener: str
    before: str = ""
    call: str = '{"name": "NAME", "arguments": ARGUMENTS}'
    between: str = ", "
    after: str = ""
    closer: str = ""
    is_bare: bool = False
    markers: tuple[str, ...] = ()
    read: Callable[[str], tuple[list[Call], str]] | None = None
    one_call_per_message: bool = False
    id_length: int | None = None

    def __post_init__(self) -> None:
        head, *tails = self.call.split("ARGUMENTS")
        if not self.opener or "NAME" not in head or len(tails) != 1:
            raise EngineError(f"The tool format {self.name} needs an opener, and a call with NAME and then ARGUMENTS.")
        try:
            re.compile(self.sign)
        except re.error as error:
            raise EngineError(f"The sign of the tool format {self.name} is no regular expression: {error}.") from None

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Return these calls as the model would write them."""
        head, tail = self.call.split("ARGUMENTS")
        each = (head.replace("NAME", name) + json.dumps(value, ensure_ascii=False) + tail for name, value in calls)
        return ("" if self.is_bare else self.opener) + self.before + self.between.join(each) + self.after
