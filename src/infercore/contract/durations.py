"""Lengths of time as people and Ollama's clients write them."""

import math
import re

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_PART = r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(ns|us|µs|ms|s|m|h|$)"
_CENTURY_S = 3e9


def parse_duration(given: object) -> float | None:
    """Return the seconds in `90`, `"90"` or `"1m30s"`, or None if it is not such. A negative time is for ever."""
    if isinstance(given, str) and re.fullmatch(rf"[-+]?(?:{_PART}){{1,8}}", given):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, given))
        given = -seconds if given.startswith("-") else seconds
    if isinstance(given, bool) or not isinstance(given, int | float):
        return None
    return given if 0 <= given < _CENTURY_S else math.inf
