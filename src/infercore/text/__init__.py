"""Tokenizers, chat templates, tool calls, grammars, streaming decode and stop strings."""

__all__: list[str] = []
