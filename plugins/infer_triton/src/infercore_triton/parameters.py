"""The parameters in an exported `config.pbtxt`, and the options of infercore that they stand for."""

from collections.abc import Mapping
from typing import Any

from infercore import ConfigError
from infercore.llm import EngineFactory
from infercore.models import Checkpoint

FORMAT_VERSION = 1
"""Of an exported model. Raise it when a parameter's meaning would change."""

_VERSION, _OPTION = "infercore_format", "engine_option."
_PLAIN = ("engine", "device", "memory")


def write_machine(settings: Mapping[str, Any]) -> dict[str, str]:
    """`settings` are keyword arguments of `LLM`, where None is no choice."""
    parameters = {name: str(settings[name]) for name in (*_PLAIN, "threads") if settings[name] is not None}
    parameters |= {_OPTION + name: value for name, value in settings["engine_options"].items()}
    return parameters | {_VERSION: str(FORMAT_VERSION)}


def read_machine(parameters: Mapping[str, str]) -> dict[str, Any]:
    if (version := parameters.get(_VERSION, "1")) != str(FORMAT_VERSION):
        raise ConfigError(f"This model was exported in format {version}. Upgrade infercore-triton, or export it again.")
    options = {name.removeprefix(_OPTION): value for name, value in parameters.items() if name.startswith(_OPTION)}
    settings: dict[str, Any] = {name: parameters[name] for name in _PLAIN if name in parameters}
    return settings | {"engine_options": options, "threads": int(parameters.get("threads", 0)) or None}


def read_layers(text: str, factory: EngineFactory) -> tuple[int, int]:
    (first, _, last), n_layers = text.partition("-"), factory.whole.n_layers
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last) < n_layers):
        raise ConfigError(f"The layers must be FIRST-LAST, from 0 to {n_layers - 1}, not {text!r}.")
    joined = factory.model.spec.joined_layers if isinstance(factory.model, Checkpoint) else frozenset()
    if wrong := joined & {int(first), int(last) + 1}:
        raise ConfigError(f"Layers {min(wrong) - 1} and {min(wrong)} must be in one stage. Choose others than {text}.")
    return int(first), int(last)
