"""Turns a model's Markdown into a tree of elements for the web page. No HTML is written or read on the way."""

from typing import Any, TypeAlias

Node: TypeAlias = str | list[Any]
"""Text, or an element as `[tag, attributes, *children]`."""
