"""Text that users hand over in files and pipes, however their editor saved it."""

import codecs
import json
import os
from typing import Any, BinaryIO

import infercore

_MAX_BYTES = 16 * 2**20


def encoding_of(beginning: bytes) -> str:
    return "utf-16" if beginning.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def read_text(stream: BinaryIO, name: str) -> str:
    if len(data := stream.read(_MAX_BYTES + 1)) > _MAX_BYTES:
        raise infercore.RequestError(f"{name} is larger than the limit of {_MAX_BYTES} bytes.")
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise infercore.RequestError(f"{name} is not UTF-8 text, from byte {error.start} on.") from None


def json_option(name: str, value: str) -> Any:
    """Read JSON, or with a leading @ the file that has it."""
    if value.startswith("@"):
        with open(os.path.expanduser(value[1:]), "rb") as file:
            value = read_text(file, value[1:])
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise infercore.ConfigError(f"--{name} takes JSON, or @FILE: {error}.") from None
