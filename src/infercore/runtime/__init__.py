"""The scheduler, the KV cache manager and the pipeline. It sees only tokens: no text, tensor maths or sockets."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from infercore.frontend import Choice, Delta, Generation, Result, Score, ToolCall, Usage

__all__ = ["Choice", "Delta", "Generation", "Result", "Score", "ToolCall", "Usage"]
"""Aliases. These belong to `infercore.frontend`, which imports this package."""

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            return getattr(import_module("infercore.frontend"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
