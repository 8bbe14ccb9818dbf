"""The input file: a request on each line, with the fields of the HTTP API."""

import hashlib
import io
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infercore.cli.files import encoding_of
from infercore.contract import RequestError, SamplingParams
from infercore.frontend.prompts import Prompt
from infercore.server.offline import MAX_BODY_BYTES, parse_json, read_request

_ID_KEYS = ("id", "custom_id")


@dataclass(frozen=True)
class Line:
    """`text` is cut short if it is over the limit, and has lone surrogates for bytes that are not text."""

    number: int
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="backslashreplace")).hexdigest()[:16]

    def fields(self) -> dict[str, Any]:
        if len(self.text) > MAX_BODY_BYTES:
            raise RequestError(f"The line is longer than the limit of {MAX_BODY_BYTES} characters.")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The line is not UTF-8 text, from character {error.start + 1} on.") from None
        return parse_json(self.text, "The line")


def read_lines(path: Path) -> Generator[Line, None, None]:
    """Blank lines are counted, and passed over."""
    with path.open("rb") as raw:
        encoding = encoding_of(raw.peek(2))
        errors = "surrogatepass" if encoding == "utf-16" else "surrogateescape"
        with io.TextIOWrapper(raw, encoding, errors) as file:
            number = 0
            try:
                while text := (rest := file.readline(MAX_BODY_BYTES + 2)):
                    number += 1
                    while rest and not rest.endswith("\n"):
                        rest = file.readline(MAX_BODY_BYTES)
                    # Files that were joined have a byte-order mark in the middle.
                    if text := text if len(text) > MAX_BODY_BYTES + 1 else text.lstrip("\ufeff").strip():
                        yield Line(number, text)
            except UnicodeError:
                raise RequestError(f"{path} begins like UTF-16 text, but is not that after line {number}.") from None


def identity(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: fields[key] for key in _ID_KEYS if isinstance(fields.get(key), str | int)}


def translate(fields: Mapping[str, Any], defaults: Mapping[str, Any]) -> tuple[Prompt, SamplingParams]:
    """A line of OpenAI's batch files has its request in `body`."""
    body = fields["body"] if isinstance(fields.get("body"), dict) else fields
    return read_request({name: value for name, value in body.items() if name not in _ID_KEYS}, defaults)
