"""Checked reading of a file's metadata."""

from collections.abc import Mapping
from typing import Any, TypeVar

from infercore import ModelError

_Value = TypeVar("_Value")
_WORDS = {int: "integer", float: "number", bool: "true or false value", str: "string"}


class Metadata:
    """Each getter raises a ModelError that names the file and the key. A key may begin with `{arch}`.

    It remembers which values were asked for, so that a setting which nothing reads can be refused.
    """

    def __init__(self, file: str, values: Mapping[str, Any]) -> None:
        self.file, self._values = file, values
        self.architecture = str(values.get("general.architecture"))[:80]
        self._asked: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return self._full(key) in self._values

    def get(self, key: str, kind: type[_Value], default: _Value | None = None) -> _Value:
        """With no `default`, the key must be there."""
        value = default if (found := self.raw(key)) is None else found
        if type(value) is not kind:
            raise self._wrong(key, f"one {_WORDS[kind]}", value)
        return value

    def optional(self, key: str, kind: type[_Value]) -> _Value | None:
        return self.get(key, kind) if key in self else None

    def count(self, key: str, most: int, default: int | None = None, *, least: int = 1) -> int:
        if isinstance(self.raw(key), list):
            raise ModelError(f"{self.file} has {self._full(key)} for each layer, and infercore supports one for all.")
        if not least <= (value := self.get(key, int, default)) <= most:
            raise self._wrong(key, f"an integer from {least} to {most:,}", value)
        return value

    def counts(self, key: str, layers: int, most: int) -> list[int]:
        """Read one positive integer for all the `layers`, or an array with one for each."""
        if not isinstance(value := self.raw(key), list):
            return [self.count(key, most)] * layers
        if len(value) < layers or not all(type(each) is int and 1 <= each <= most for each in value[:layers]):
            raise self._wrong(key, f"an integer from 1 to {most:,} for each of {layers} layers", value)
        return value[:layers]

    def number(self, key: str, least: float, most: float, default: float | None = None) -> float:
        if not least <= (value := self.get(key, float, default)) <= most:
            raise self._wrong(key, f"a number from {least:g} to {most:g}", value)
        return value

    def flags(self, key: str, count: int) -> list[bool]:
        """Read an array that says yes or no for each of `count` layers. It may go on for layers that are not run."""
        value = self.raw(key)
        if not isinstance(value, list) or len(value) < count or not {*value} <= {False, True}:
            raise self._wrong(key, f"a true or false value for each of {count} layers", value)
        return [bool(each) for each in value[:count]]

    def array(self, key: str, kind: type[_Value]) -> list[_Value]:
        value = self.raw(key)
        if not isinstance(value, list) or (value and type(value[0]) is not kind):  # its items are all of one type
            raise self._wrong(key, f"an array with a {_WORDS[kind]} in each place", value)
        return value

    def raw(self, key: str) -> Any:
        """For a key whose type differs between writers. It is None if it is absent."""
        self._asked.add(full := self._full(key))
        return self._values.get(full)

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._asked}

    def _full(self, key: str) -> str:
        return key.replace("{arch}", self.architecture)

    def _wrong(self, key: str, wanted: str, value: object) -> ModelError:
        found = "nothing" if value is None else described(value)
        return ModelError(
            f"{self.file} needs {wanted} for {self._full(key)}, and has {found}. Fetch or convert it again."
        )


def described(value: object) -> str:
    """Return a value as an error shows it."""
    return f"an array of {len(value)}" if isinstance(value, list) else repr(value)[:60]
