"""The plugin that comes with the core. Every `Registry` begins with it, through the hooks that any plugin has."""

from collections.abc import Iterable
from importlib import import_module
from itertools import chain
from typing import TYPE_CHECKING

from infercore.frontend.chat.formats import FORMATS
from infercore.models import Family, families
from infercore.partitioning import Strategy, strategies
from infercore.plugins import Dialect, ToolFormat, hookimpl

if TYPE_CHECKING:
    from infercore.server import Operation


@hookimpl
def infercore_model_families() -> Iterable[Family]:
    return families.BUILT_IN


@hookimpl
def infercore_partitioning_strategies() -> Iterable[Strategy]:
    return strategies.BUILT_IN


@hookimpl
def infercore_tool_formats() -> Iterable[ToolFormat]:
    return FORMATS


@hookimpl
def infercore_dialects() -> Iterable[Dialect]:
    return [
        _dialect(
            "openai", "openai.chat", "openai.completions", "openai.responses", "openai.embeddings", "openai.models"
        ),
        _dialect("anthropic", "anthropic.messages"),
        _dialect("ollama", "ollama.generation", "ollama.embeddings", "ollama.models"),
        _dialect("cohere", "rerank"),
        _dialect("fauxpilot", "editors"),
        _dialect("megatron", "megatron"),
        _dialect("vllm", "tokens"),
    ]


def _dialect(name: str, *modules: str) -> Dialect:
    """The modules are imported only by a server, since Starlette and pydantic are slow to load."""

    def load() -> "Iterable[Operation]":
        return chain.from_iterable(import_module(f"infercore.server.{module}").OPERATIONS for module in modules)

    return Dialect(name, load)
