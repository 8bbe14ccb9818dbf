"""DRY, "don't repeat yourself": penalises the token that would make a repetition longer."""

import math
from collections.abc import Container, Iterator, Sequence

_GREATEST_GROWTH = math.log(1e30)  # which leaves room in float32 for the multiplier


def dry_penalties(
    tokens: Sequence[int], multiplier: float, base: float, allowed_length: int, breakers: Container[int], longest: int
) -> dict[int, float]:
    """Return what to take from the logits that follow `tokens`, by id. No match counts more than `longest` tokens."""
    backwards = tokens[::-1]
    unbroken = next((index for index, token in enumerate(backwards[:longest]) if token in breakers), longest)
    if unbroken < allowed_length:
        return {}
    lengths: dict[int, int] = {}
    for shift, length in _matches(backwards):
        if length >= allowed_length and (following := backwards[shift - 1]) not in breakers:
            lengths[following] = max(min(length, unbroken), lengths.get(following, 0))
    rate = math.log(base)
    return {
        token: multiplier * math.exp(min((length - allowed_length) * rate, _GREATEST_GROWTH))
        for token, length in lengths.items()
    }


def _matches(items: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The Z-algorithm: for each later place where the first item occurs, how far `items` matches itself there."""
    size = len(items)
    reach = [0] * size
    left = right = 0  # items[left:right] is the match that ends furthest on
    for shift in [index for index in range(1, size) if items[index] == items[0]]:
        length = min(reach[shift - left], right - shift) if shift < right else 0
        while shift + length < size and items[length] == items[shift + length]:
            length += 1
        if shift + length > right:
            left, right = shift, shift + length
        reach[shift] = length
        yield shift, length
