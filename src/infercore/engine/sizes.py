"""Amounts of memory as people write them."""

import re

from infercore.contract import ConfigError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Return the bytes in `4GiB`, `500MB` or `1024`. A bare letter, as in `4G`, is the binary unit."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise ConfigError(f"{text!r} is not an amount of memory. Write it like 4GiB or 500MB.")
    number, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    return int(float(number) * base ** " kmgt".index((prefix or " ").lower()))


def format_size(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
