"""Prompt lookup: drafts that a text goes on as it did the last time that it ended this way."""

from collections import defaultdict
from collections.abc import Iterator

_INDEXED = 8192  # of a prompt's last tokens
_CANDIDATES = 8
_LONGEST = 12
# By the match's length from 2 on: which rate it counts towards. Then each rate's first value, and how fast it moves.
_KIND = (0, 0, 0, 1, 2, 2, 3, 3, 3, 3, 3, 3, 4)
_FIRST_RATES = (0.25, 0.4, 0.6, 0.75, 0.92)
_PACES = (0.1, 0.1, 0.1, 0.1, 0.04)


class Lookup:
    """Follows a list that grows, at a constant cost a token. It learns from every draft, sent or not."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._after: dict[tuple[int, int], list[int]] = defaultdict(list)  # the places that follow each pair
        for place in range(max(len(tokens) - _INDEXED, 2), len(tokens)):
            self._after[tokens[place - 2], tokens[place - 1]].append(place)
        self._rates = list(_FIRST_RATES)
        self._seen = len(tokens)
        self._place = self._length = 0  # of the draft, and of the match before it
        self._search()

    def chances(self) -> Iterator[float]:
        """Yield, for one drafted token after another, the chance that it is right if those before it are."""
        self._catch_up()
        length = self._length
        while length:
            yield self._rates[_KIND[length]]
            length = min(length + 1, _LONGEST)

    def draft(self, count: int) -> list[int]:
        """Return that many of the tokens that `chances` was about."""
        run = self._tokens[self._place : self._place + count]
        return (run * count)[:count]  # a run that reaches the end is a loop

    def _catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._seen, len(tokens)):
            if self._length:
                is_right, kind = tokens[self._place] == tokens[end], _KIND[self._length]
                self._rates[kind] += _PACES[kind] * (is_right - self._rates[kind])
                self._place, self._length = self._place + 1, min(self._length + 1, _LONGEST) * is_right
            if end >= 2:
                self._after[tokens[end - 2], tokens[end - 1]].append(end)
            self._seen = end + 1
            if self._length < _LONGEST:
                self._search()

    def _search(self) -> None:
        tokens, end = self._tokens, self._seen
        places = self._after.get((tokens[end - 2], tokens[end - 1]), []) if end >= 2 else []
        for place in places[: -_CANDIDATES - 1 : -1]:
            length, most = 2, min(place, _LONGEST)
            while length < most and tokens[place - length - 1] == tokens[end - length - 1]:
                length += 1
            if length > self._length:
                self._place, self._length = place, length
