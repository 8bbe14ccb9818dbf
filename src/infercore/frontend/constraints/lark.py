"""Pieces of llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A model that is at a loss writes all the white space that it may, at every place, and runs out of tokens.
WHITE_SPACE = r"\x20|\x0A(\x20{0,12}|\x09{0,4})"
_MOST_BITS = 63
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_FINE_POINTS = re.compile(r"pattern|format|multipleOf|(min|max|exclusiveM).*")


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


class Rules:
    """Gives rules their names. Those that are alike are written once, as most arguments are plain strings."""

    SELF = "\0"
    """Stands for a rule's own name."""

    def __init__(self) -> None:
        self.written: list[str] = []
        self._names: dict[str, str] = {}

    def named(self, rule: str, letter: str = "r") -> str:
        if rule not in self._names:
            self._names[rule] = f"{letter}{len(self._names)}"
            self.written.append(rule.replace(self.SELF, self._names[rule]))
        return self._names[rule]

    def either(self, *choices: str) -> str:
        return self.named(f"{self.SELF}: {' | '.join(choices)}")

    def terminal(self, pattern: str) -> str:
        return self.named(f"{self.SELF}: ({pattern})", "R")

    def any_order(self, required: list[str], optional: list[str], other: str | None, separator: str) -> str:
        """Return a rule for all the `required` and any of the `optional`, each once, among any number of `other`."""
        if len(required) > _MOST_BITS:  # they keep their order, as one
            required = [self.either(f" {separator} ".join(required))]
        if not (items := [*required, *optional, *filter(None, [other])]):
            return '""'
        rest, bits = f"{self.SELF}_rest", min(len(required) + len(optional), _MOST_BITS)  # later ones may repeat
        firsts, nexts = [] if required else ['""'], [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, item in enumerate(items):
            firsts.append(f"{item} {rest}::{hex((bit < bits) << bit)}")
            nexts.append(
                f"{separator} {item} {rest}::" + (f"set_bit({bit}) %if bit_clear({bit})" if bit < bits else "_")
            )
        return self.named(f"{self.SELF}: {' | '.join(firsts)}\n{rest}::_: {' | '.join(nexts)}")


def json_rule(schema: Mapping[str, Any], *, lenient: bool) -> str:
    """A `lenient` schema's keywords that cannot be enforced are passed over, and not refused."""
    options = {"whitespace_pattern": WHITE_SPACE, "lenient": lenient}
    kept = _without(dict(schema), lambda key, item: key == "pattern" and has_look_arounds(item)) if lenient else schema
    return f"%json {json.dumps({**kept, 'x-guidance': options}, ensure_ascii=False)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def has_look_arounds(pattern: object) -> bool:
    """Whether it is a regular expression with what llguidance cannot compile."""
    return isinstance(pattern, str) and bool(re.search(r"\(\?<?[=!]|\\[1-9bBk]", pattern))


def coarse(schema: Any) -> Any:
    """Return a schema's structure alone: no patterns, formats, bounds or unknown types."""

    def is_fine_point(key: str, item: object) -> bool:
        is_keyword = isinstance(item, str | int | float) and not isinstance(item, bool)  # or else a property's name
        return is_keyword and bool(_FINE_POINTS.fullmatch(key) or (key == "type" and item not in _TYPES))

    return _without(schema, is_fine_point)


def _without(value: Any, is_left_out: Callable[[str, object], bool]) -> Any:
    if isinstance(value, list):
        return [_without(item, is_left_out) for item in value]
    if not isinstance(value, dict):
        return value
    kept = ((key, item) for key, item in value.items() if not is_left_out(key, item))
    return {
        key: item if key in ("const", "enum") and not isinstance(item, dict) else _without(item, is_left_out)
        for key, item in kept
    }
