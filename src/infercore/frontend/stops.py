"""Ends a stream of text at the first stop string."""

from collections.abc import Sequence

from infercore.contract import SamplingParams


def stop_strings(params: SamplingParams) -> list[str]:
    line_ends = ["\n", "\r\n"]
    empty_lines = [first + second for first in line_ends for second in line_ends]
    return [*params.stop, *line_ends * params.stop_on_eol, *empty_lines * params.stop_on_double_eol]


def certain_length(text: str, markers: Sequence[str]) -> int:
    """Count the characters before the first that could turn out to begin a marker."""
    suspects = range(max(len(text) - max(map(len, markers), default=0) + 1, 0), len(text))
    return next((i for i in suspects if any(marker.startswith(text[i:]) for marker in markers)), len(text))


class StopFilter:
    """Holds back only the text that could still turn out to begin a stop string.

    Attributes:
        matched: The stop string that has come.
        last_characters: Text with none of these completes none.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._first_characters = stops, frozenset(stop[0] for stop in stops)
        self.last_characters = frozenset(stop[-1] for stop in stops)
        self._held = ""
        self.matched: str | None = None

    def push(self, text: str) -> str:
        """Return the text that is now certain to be part of the answer."""
        if not self._stops or (not self._held and self._first_characters.isdisjoint(text)):
            return text
        text = self._held + text
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            (cut, self.matched), self._held = min(found), ""
            return text[:cut]
        cut = certain_length(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Return what was held back, once no more text will come."""
        held, self._held = self._held, ""
        return held
