"""Ends a stream of text at the first stop string."""

from collections.abc import Sequence


class StopFilter:
    """Holds back only the text that could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        """Return the text that is now certain to be part of the answer."""
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        suspects = range(max(len(text) - self._longest + 1, 0), len(text))
        cut = next((i for i in suspects if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Return what was held back, once no more text will come."""
        held, self._held = self._held, ""
        return held
