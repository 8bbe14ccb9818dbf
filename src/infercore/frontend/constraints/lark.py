"""Pieces of llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# A model that is at a loss writes all the white space that it may, at every place, and runs out of tokens.
WHITE_SPACE = r"\x20|\x0A(\x20{0,12}|\x09{0,4})"


@dataclass(frozen=True)
class Speller:
    """Writes markup. A marker that is a special token has no text to match, so it goes by its id."""

    special: Mapping[str, int]

    def __call__(self, text: str) -> str:
        return " ".join(
            f"<[{self.special[part]}]>" if part in self.special else literal(part) for part in self._parts(text)
        )

    def up_to(self, rule: str, markup: str, text: str = "ANY") -> str:
        """Return a rule for what the terminal `text` allows, up to and with the first `markup`."""
        is_lazy = self.special.keys().isdisjoint(self._parts(markup))
        return f"{rule}{'[lazy]' * is_lazy}: {text} {self(markup)}"

    def _parts(self, text: str) -> list[str]:
        parts = re.split(f"({'|'.join(map(re.escape, self.special))})", text) if self.special else [text]
        return [*filter(None, parts)]


def json_rule(schema: Mapping[str, Any], *, lenient: bool) -> str:
    """A `lenient` schema's keywords that cannot be enforced are passed over, and not refused."""
    options = {"whitespace_pattern": WHITE_SPACE, "lenient": lenient}
    kept = _without_look_arounds(dict(schema)) if lenient else schema
    return f"%json {json.dumps({**kept, 'x-guidance': options}, ensure_ascii=False)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def has_look_arounds(pattern: object) -> bool:
    """Whether it is a regular expression with what llguidance cannot compile."""
    return isinstance(pattern, str) and bool(re.search(r"\(\?<?[=!]|\\[1-9bBk]", pattern))


def _without_look_arounds(value: Any) -> Any:
    """llguidance passes over unknown keywords if asked, but not over patterns that it cannot compile."""
    if isinstance(value, list):
        return list(map(_without_look_arounds, value))
    if not isinstance(value, dict):
        return value
    items = value.items()
    return {key: _without_look_arounds(item) for key, item in items if key != "pattern" or not has_look_arounds(item)}
