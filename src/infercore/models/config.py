"""Checked reading of `config.json`."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

from infercore.contract import ModelError

_Choice = TypeVar("_Choice")


class Config:
    """Each getter raises a ModelError that names the option. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        value = self._values.get(name)
        return default if value is None else value

    def with_defaults(self, **values: Any) -> "Config":
        """Fill in options that are left out. One that is null stays so."""
        return Config({**values, **self._values})

    def with_values(self, **values: Any) -> "Config":
        return Config({**self._values, **values})

    def count(self, name: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < least:
            raise ModelError(f"config.json needs an integer of at least {least} for {name}, not {value!r}.")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ModelError(f"config.json needs a positive number for {name}, not {value!r}.")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise ModelError(f"config.json needs true or false for {name}, not {value!r}.")
        return value

    def section(self, name: str) -> "Config | None":
        value = self.get(name)
        if value is not None and not isinstance(value, dict):
            raise ModelError(f"config.json needs an object for {name}, not {value!r}.")
        return Config(value) if value else None

    def choice(self, name: str, choices: Mapping[str, _Choice], default: str) -> _Choice:
        value = self.get(name, default)
        if not isinstance(value, str) or value not in choices:
            raise ModelError(f"config.json has {name} {value!r}. infercore supports: {', '.join(choices)}.")
        return choices[value]

    def require(self, name: str, only: object) -> None:
        """Refuse an option that would change the numbers, unless it has the value that does not."""
        if (value := self.get(name, only)) != only:
            raise ModelError(f"config.json sets {name} to {value!r}, which infercore does not support.")
