"""Checks of a request's numbers, strings and lists. Each returns a plain copy, or raises a RequestError."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from infercore.contract.errors import RequestError

_MAX_LISTED_IDS = 2**18
_MAX_BREAKERS, _LONGEST_BREAKER = 256, 64
_GREATEST_BIAS = 100


def number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    is_number = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        noun = "an integer" if kind is int else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {noun} {bounds}, not {value!r:.40}.", name)
    return kind(value)  # numpy scalars become plain numbers


def text(name: str, value: object, shortest: int = 0, longest: float = math.inf) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} takes text, not {value!r:.40}.", name)
    if not shortest <= len(value) <= longest:
        raise RequestError(f"{name} takes text of {shortest} to {longest} characters, not {len(value)}.", name)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(f"{name} is not valid Unicode at character {error.start}.", name) from None
    return value


def listed(name: str, value: object, most: int) -> Sequence[Any]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes):
        shown = "an object" if isinstance(value, Mapping) else f"{value!r:.40}"  # a large one is slow to write out
        raise RequestError(f"{name} must be a list, not {shown}.", name)
    if len(value) > most:
        raise RequestError(f"{name} has {len(value)} items, and the limit is {most}.", name)
    return value


def strings(name: str, value: object, *, most: int, longest: int) -> tuple[str, ...]:
    """One string stands for a list of it."""
    items = (value,) if isinstance(value, str) else listed(name, value, most)
    return tuple(text(name, item, 1, longest) for item in items)


def token_ids(name: str, value: object) -> tuple[int, ...]:
    return tuple(_token_id(name, item) for item in listed(name, value, _MAX_LISTED_IDS))


def breakers(name: str, value: object) -> tuple[str | int, ...]:
    return tuple(
        text(name, item, 1, _LONGEST_BREAKER) if isinstance(item, str) else _token_id(name, item)
        for item in listed(name, value, _MAX_BREAKERS)
    )


def biases(name: str, value: object) -> dict[int, float]:
    """The keys may be digits, since those of JSON are strings."""
    if not isinstance(value, Mapping) or len(value) > _MAX_LISTED_IDS:
        raise RequestError(f"{name} must map at most {_MAX_LISTED_IDS} token ids to numbers.", name)
    checked = {}
    for key, bias in value.items():
        is_spelt = isinstance(key, str) and key.isdecimal() and len(key) < 12
        checked[_token_id(name, int(key) if is_spelt else key)] = number(
            name, bias, float, -_GREATEST_BIAS, _GREATEST_BIAS
        )
    return checked


def in_vocabulary(name: str, tokens: Sequence[Any], vocab_size: int) -> list[int]:
    if set(map(type, tokens)) == {int} and 0 <= min(tokens) <= max(tokens) < vocab_size:  # at the speed of C
        return list(tokens)
    for token in tokens:
        is_integer = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
        if not (is_integer and 0 <= token < vocab_size):
            raise RequestError(f"Token ids run from 0 to {vocab_size - 1}, and {token!r:.40} is not one.", name)
    return list(map(int, tokens))


def _token_id(name: str, value: Any) -> int:
    if type(value) is int and value >= 0:
        return value
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 0:
        raise RequestError(f"{name} takes token ids, and {value!r:.40} is not one.", name)
    return int(value)
